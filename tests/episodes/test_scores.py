"""What the reward function is told of an episode, and how the parts of its score add up."""

import json

import pytest
from transformers import AutoTokenizer

from tests.agents.chat import MULTI_TURN, chat_overrides, save_secrets
from tests.runs import MODEL
from tests.tiny import save_model
from verl_lite import RewardError

CODE = """
def nothing(extra_info):
    return 0.0

def as_in_verl(extra_info):
    return {"score": 0} | {name: extra_info[name] for name in ("turn_scores", "tool_rewards", "num_turns")}

calls = []

def mostly_down():
    calls.append(1)
    return 1 / (len(calls) % 4 == 0)

def large():
    return 3e38

class Pays:
    turns = 0

    def step(self, reply):
        self.turns += 1
        return "a", self.turns / 4 + 0.125, self.turns == 2
"""
FUNCTION = "reward.custom_reward_function"
VALIDATE = ("trainer.val_only=true", "data.val_max_samples=4", "data.shuffle=false", "reward.num_workers=0")


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "score_parts.py"
    path.write_text(CODE)
    return path


@pytest.fixture(scope="module")
def with_environment(code):
    """Every other row has an environment, which pays 1 in two steps."""
    settings = chat_overrides(code.parent)
    save_secrets(code.parent / "rows.jsonl", environment=["Pays", None], data_source=["game", "openai/gsm8k"])
    return [*settings, f"{MULTI_TURN}={{environment: {{path: {code}}}, num_workers: 1}}", *VALIDATE]


def test_validation_sees_an_environments_score_beside_a_function_that_returns_zero(train, code, with_environment):
    (metrics,) = train(*with_environment, f"{FUNCTION}={{path: {code}, name: nothing}}").metrics
    assert metrics["val-core/game/acc/mean@1"] == metrics["val-aux/game/acc/pass@1"] == 1
    assert metrics["val-core/openai/gsm8k/acc/mean@1"] == 0


def test_extra_info_has_verls_keys_with_and_without_turns(train, code, with_environment):
    def reported(*settings):
        line = train(*settings, f"{FUNCTION}={{path: {code}, name: as_in_verl}}").lines("validation/0.jsonl")[0]
        return line["turn_scores"], line["tool_rewards"], line["num_turns"]

    assert reported(*VALIDATE) == ([], [], 2)
    assert reported(*with_environment) == ([0.375, 0.625], [], 4)


def test_rewards_that_add_up_past_float32_are_an_error_that_names_the_row(train, code):
    with pytest.raises(RewardError) as caught:
        train(f"{FUNCTION}={{path: {code}, name: large, weights: 2}}", "reward.num_workers=0")
    assert "too large for float32" in str(caught.value) and "train.jsonl, row" in str(caught.value)


def test_reasoning_that_the_prompt_opens_and_the_response_never_closes_is_no_answer(train, tmp_path):
    """The model's every word is the right answer."""
    model = save_model(tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    words = ["<pad>", "<eos>", "<think>", *(f"\\boxed{{7}}{letter}" for letter in "abcdefg")]
    tokenizer["model"]["vocab"] = {word: number for number, word in enumerate(words)}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    rows = [{"prompt": prompt, "answer": "7"} for prompt in (words[3], f"{words[3]} <think>")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = [f"{MODEL}.path={model}", f"data={{train_files: [], val_files: {tmp_path}/rows.jsonl}}", *VALIDATE]
    settings += ["data={answer_key: answer, default_data_source: lighteval/MATH}", f"{FUNCTION}.path=null"]
    lines = train(*settings).lines("validation/0.jsonl")
    assert [(line["output"].startswith("\\boxed{7}"), line["score"]) for line in lines] == [(True, 1), (True, 0)]


def test_reasoning_in_special_tokens_is_no_part_of_the_reply(tiny):
    from verl_lite.reward.reasoning import Replies

    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["[THINK]", "[/THINK]"]})

    def reply(prompt, response):
        ids = tokenizer.encode(response)
        return Replies(tokenizer).of(tokenizer.encode(prompt), ids, tokenizer.decode(ids, skip_special_tokens=True))

    assert reply("a", "[THINK] b [/THINK] c <eos>") == reply("a [THINK]", "b [/THINK] c") == reply("a", "c") == "c"
    assert reply("a", "[THINK] b") == reply("a [THINK]", "b") == ""


def test_a_validation_counts_what_it_skips_and_is_then_no_best(train, code):
    settings = [f"{FUNCTION}={{path: {code}, name: mostly_down}}", "reward.on_error=skip", *VALIDATE[1:]]
    settings += ["trainer.test_freq=1", "trainer.best_checkpoint_metric='val-core/copy/acc/mean@1'"]
    run = train(*settings, "trainer.total_training_steps=1")
    assert run.metrics[-1]["val-aux/skipped_ratio"] == 0.75
    assert not (run.folder / "best_checkpointed_iteration.txt").exists()
