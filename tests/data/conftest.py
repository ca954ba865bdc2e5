import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.data.prompts import load_prompts
from verl_lite.data.tokenize import PromptEncoder

# Like Qwen's, it renders nothing for a prompt that is not a list of messages, or for a role it does not know.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role in ['system', 'user', 'assistant'] %}"
    "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}{{ suffix }}"
)


def byte_tokenizer(chat_template):
    """One token a byte. It wraps text in BOS and EOS, as some Llama tokenizers do."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@pytest.fixture(scope="session")
def chat_tokenizer():
    return byte_tokenizer(TEMPLATE)


@pytest.fixture(scope="session")
def base_tokenizer():
    return byte_tokenizer(None)


@pytest.fixture
def load(tmp_path, chat_tokenizer):
    """Saves rows (as JSONL), text or bytes under `name`, and loads them with these data keys."""

    def save_and_load(content, name="train.jsonl", tokenizer=chat_tokenizer, max_samples=-1, seed=0, **keys):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig(**keys)
        return load_prompts(
            read_files([str(tmp_path / name)], config), config, PromptEncoder(tokenizer, config), max_samples, seed
        )

    return save_and_load


@pytest.fixture
def chat_encoder(chat_tokenizer):
    return PromptEncoder(chat_tokenizer, DataConfig())
