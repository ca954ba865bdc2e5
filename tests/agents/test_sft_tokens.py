"""Under published chat templates, a conversation has the tokens and mask of the episode that would have written it."""

from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.agents.chat import results
from tests.agents.scripted import stops_of
from verl_lite.data.files import read_files
from verl_lite.data.records import Place
from verl_lite.sft.conversations import ConversationReader

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
FAMILIES = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4_7", "gptoss", "mistral_medium_3_5", "gemma4_v5"]


def read(player, family, *messages):
    config = player.config.with_values({"sft.max_length": 99_999})
    reader = ConversationReader(config, player.tokenizer, player.setup.catalog, stops_of(family))
    (one,) = reader.read(
        [(Place("chats.jsonl", 1), {"messages": [{"role": "user", "content": "What is it?"}, *messages]})]
    )
    return one.ids, [one.ids[start:stop] for start, stop in one.ground_truth]


@pytest.mark.parametrize(
    ("family", "settings"), [*((one, {}) for one in FAMILIES), ("smollm2", {"tool_prompt": "system"})]
)
def test_a_call_its_result_and_the_answer(family, settings, play):
    player = play(family, **settings)
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    tokens, turns = read(
        player, family, call, {"role": "tool", "content": "5"}, {"role": "assistant", "content": "Five."}
    )
    episode = player.run(*map(player.tokenizer.decode, turns))
    (sequence,) = episode.sequences
    assert results(episode) == ["5"] and episode.finish_reason == "stop" and "Five." in episode.text
    assert tokens.tolist() == [*sequence.context.tokens, *sequence.tokens]
    assert np.concatenate(turns).tolist() == list(compress(sequence.tokens, sequence.loss_mask))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "glm4_7"])
def test_the_reasoning_of_earlier_turns_is_trained_too(family, play):
    player = play(family, tools=False, environment={})
    thought = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nOne."}
    tokens, turns = read(player, family, thought, {"role": "user", "content": "And?"}, thought)
    assert all("Hm." in text and "One." in text for text in map(player.tokenizer.decode, turns))
    assert player.tokenizer.decode(tokens).count("<think>") == 2


def test_parquet_adds_no_arguments_to_a_call(play, tmp_path):
    player = play()
    other = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in (other, CALL)]
    rows = [{"messages": [{"role": "user", "content": "What is it?"}, turn]} for turn in turns]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
    config = player.config.with_values({"sft.max_length": 99_999})
    reader = ConversationReader(config, player.tokenizer, player.setup.catalog, stops_of("qwen2_5"))
    first, _ = reader.read(read_files([str(tmp_path / "chats.parquet")], config.data))
    assert first.ids.tolist() == read(player, "qwen2_5", turns[0])[0].tolist()
