"""The schema of supervised fine-tuning. `main_sft` takes these keys under verl's names too (see `sft/keys.py`)."""

from typing import Annotated

from verl_lite.config.fields import ONE_OR_MANY, Count, Section, key

Keys = Annotated[list[str] | None, ONE_OR_MANY]


class SftConfig(Section):
    enable: bool = key(False, "Fine-tune on conversations, with no rollout and no reward. `main_sft` sets it.")
    max_length: Count = key(1024, "The most tokens in a conversation.")
    messages_key: str = key("messages", "The column that holds a conversation.")
    tools_key: str = key("tools", "The column that holds a conversation's tools. Without it, they are the run's.")
    enable_thinking_key: str = key("enable_thinking", "The column that is passed to the chat template by this name.")
    enable_thinking_default: bool | None = key(None, "What rows without that column pass; null passes nothing.")
    response_key: str | None = key(None, "The column of replies to `data.prompt_key`, in place of conversations.")
    prompt_dict_keys: Keys = key(None, "Where the prompt's column holds objects, the keys that lead to the prompt.")
    response_dict_keys: Keys = key(None, "Where the reply's column holds objects, the keys that lead to the reply.")
    min_score: float | None = key(None, "Train only on rows whose `score` is at least this, as in a run's dumps.")
    save_each_epoch: bool = key(False, "Save after each epoch, as verl's `trainer.save_freq=after_each_epoch` does.")
    test_each_epoch: bool = key(
        False, "Validate after each epoch, as verl's `trainer.test_freq=after_each_epoch` does."
    )
