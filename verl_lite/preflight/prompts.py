"""Says what is probably a mistake in prompts that could be read, each time with the key that changes it."""

import re
from dataclasses import replace
from typing import Any

from verl_lite.config.schema import Config, DataConfig
from verl_lite.data.lost_media import unfilled_placeholder_notice, unread_media_notice
from verl_lite.data.messages import without_pictures
from verl_lite.data.prompts import Prompt, PromptSet, name_rows
from verl_lite.data.records import BadRow, logger, plain_name
from verl_lite.data.row_media import MEDIA_COLUMNS
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.errors import DataError

TEMPLATE_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
PLACEHOLDER = "PLACEHOLDER"


def check_ground_truths(config: Config, prompts: PromptSet, files_key: str, takes_ground_truth: bool) -> None:
    """A built-in scorer cannot do without a ground truth. The user's own function may."""
    if prompts.has_plain_ground_truths:
        return
    is_built_in = not config.reward.custom_reward_function.path
    missing = []
    changed = []
    columns: set[str] = set()
    for prompt in prompts:
        if is_built_in and prompt.ground_truth in (None, ""):
            raise DataError(
                f"{prompt.origin} has no ground truth, which the {prompt.data_source} scorer needs. "
                f"Put it in reward_model.ground_truth, or name its column with data.answer_key: {list(prompt.columns)}."
            )
        if prompt.ground_truth is None:
            missing.append(prompt.origin)
            columns.update(prompt.columns)
        if prompt.truth_was_changed:
            changed.append(prompt.origin)
    if 0 < len(missing) < len(prompts):
        logger.warning(f"{len(missing)} of {len(prompts)} prompts have no ground truth: {name_rows(missing)}.")
    elif missing and takes_ground_truth:
        logger.warning(
            f"The reward function takes ground_truth, but no row of {files_key} has one, so it will get None. "
            f"Set data.answer_key to the column of answers; the columns are {sorted(columns)}."
        )
    if changed:
        logger.warning(
            f"Ground truths that are numbers are passed as text, and empty ones as None ({len(changed)} in all, first "
            f"in {changed[0]}). Set data.ground_truth_as=stored to pass them unchanged."
        )


def check_for_lost_pictures(config: DataConfig, prompts: PromptSet) -> None:
    """For a model that could see, in a run in which no row has a picture."""
    for prompt in prompts:
        notice = unfilled_placeholder_notice(config, prompt, prompt.origin)
        if notice:
            logger.warning(notice)
            return


def check_prompt_text(config: DataConfig, tokenizer: Any, prompts: PromptSet) -> None:
    if not prompts:
        return
    markup = _template_markup(PromptEncoder(tokenizer, config), prompts[0])
    has_media_column = any(plain_name(name) in MEDIA_COLUMNS for name in prompts.column_names)
    templated = []
    media_notice = None
    for prompt in prompts:
        if any(tag in message["content"] for message in prompt.messages for tag in markup):
            templated.append(prompt.origin)
        if has_media_column and not media_notice:
            media_notice = unread_media_notice(prompt, prompt.origin)
    if templated:
        logger.warning(
            f"Prompts already hold the chat template's {' or '.join(map(repr, markup))} ({len(templated)} in all, "
            f"first in {templated[0]}), and will be wrapped twice. Set data.use_chat_template=false to prevent it."
        )
    if media_notice:
        logger.warning(media_notice)


def _template_markup(encoder: PromptEncoder, prompt: Prompt) -> list[str]:
    """The tags that the template writes next to a user's text, such as <|im_start|> and <|im_end|>."""
    messages = [
        message | {"content": PLACEHOLDER} if message["role"] == "user" else message
        for message in without_pictures(prompt.messages)
    ]
    try:
        text = encoder.render(replace(prompt, messages=messages))
    except BadRow:  # The template accepted the real text, and refuses the placeholder.
        return []
    if not encoder.is_templated or PLACEHOLDER not in text:
        return []
    before, _, after = text.partition(PLACEHOLDER)
    nearest_tags = TEMPLATE_TAG.findall(before)[-1:] + TEMPLATE_TAG.findall(after)[:1]
    return list(dict.fromkeys(nearest_tags))
