"""Loads the policy's tokenizer, or says why it cannot."""

import os
from typing import Any

from verl_lite.errors import ModelError


def load_tokenizer(path: str, trust_remote_code: bool = False, chat_template: str | None = None) -> Any:
    """The tokenizer in a folder or on the hub. `chat_template` replaces its own."""
    location = os.path.expanduser(path)
    is_hub_name = not location.startswith(("/", ".", "~")) and location.count("/") <= 1
    if not is_hub_name and not os.path.isdir(location):
        raise ModelError(f"There is no model folder at {location}. Give a folder, or a hub name such as owner/model.")

    from transformers import AutoTokenizer  # Takes seconds, which a mistyped path should not wait for.

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub client, the parsers and a model's own code share no base class.
        problem = "cannot be loaded" if os.path.isdir(location) else "is in no folder here, and the hub did not give it"
        raise ModelError(f"The tokenizer of {location} {problem}: {error}") from error
    # From a config.json alone, transformers builds a tokenizer that knows only special tokens.
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise ModelError(f"{location} holds no tokenizer files. Set actor_rollout_ref.model.tokenizer_path.")
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return tokenizer
