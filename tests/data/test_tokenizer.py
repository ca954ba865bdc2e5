import pytest

from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import ModelError


def test_home_is_expanded_and_the_template_replaced(tmp_path, monkeypatch, chat_tokenizer):
    monkeypatch.setenv("HOME", str(tmp_path))
    chat_tokenizer.save_pretrained(tmp_path / "model")
    assert load_tokenizer("~/model").chat_template == chat_tokenizer.chat_template
    tokenizer = load_tokenizer("~/model", chat_template="Q: {{ messages[0].content }}")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Q: Hi"


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no model folder at .*absent"):
        load_tokenizer(str(tmp_path / "absent"))


@pytest.mark.parametrize(
    "config", ['{"model_type": "qwen2"}', '{"model_type": "llama"}', '{"model_type": "gpt2"}', "{"]
)
def test_a_folder_with_no_tokenizer_is_refused(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ModelError, match=r"no tokenizer files|cannot be loaded"):
        load_tokenizer(str(tmp_path))
