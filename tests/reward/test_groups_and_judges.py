from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import plain
from tests.agents.chat import WORDS, save_chat_model
from tests.models.families import save_family
from tests.reward.judged import question_about
from tests.runs import ahead
from tests.tiny import save_rows
from verl_lite import load_config
from verl_lite.errors import RefusedError, RewardError
from verl_lite.preflight import run_preflight

FUNCTION = "reward.custom_reward_function"
JUDGED = f"{FUNCTION}.path={Path(__file__).with_name('judged.py')}"


@pytest.mark.parametrize("mode", [[], ahead("colocate_async", 1)], ids=["sync", "async"])
def test_rows_with_the_same_text_reach_a_group_reward_as_groups_of_their_own(mode, train, tmp_path):
    rows = save_rows(tmp_path / "same.jsonl", ["abc"] * 8)
    settings = [JUDGED, f"{FUNCTION}.name=[rank,alone]", "reward.reward_manager.name=group", "reward.num_workers=0"]
    run = train(*settings, *mode, f"data.train_files={rows}", f"data.val_files={rows}", "trainer.test_freq=2")
    lines = run.responses(1) + run.responses(2)
    assert len({line["its_uid"] for line in lines}) == len({(line["uid"], line["its_uid"]) for line in lines}) == 16
    assert all(line["its_uid"] == line["uid_alone"] for line in lines)
    assert {(line["size"], line["its_split"]) for line in lines} == {(4, "train")}
    assert {(line["size"], line["its_split"]) for line in run.lines("validation/2.jsonl")} == {(1, "val")}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("judge"), initializer_range=0.5)


def with_judge(judge):
    """These are verl's keys."""
    rollout = "{name: vllm, tensor_model_parallel_size: 2, gpu_memory_utilization: 0.8, response_length: 6}"
    model = f"reward.reward_model={{enable: true, model_path: {judge}, rollout: {rollout}}}"
    return [model, JUDGED, "reward.num_workers=1"]


@pytest.mark.parametrize(("workers", "mode"), [(2, []), (1, ahead("colocate_async", 1))], ids=["sync", "async"])
def test_a_reward_function_gets_the_stock_judges_verdicts(workers, mode, judge, train):
    run = train(
        *with_judge(judge),
        *mode,
        "trainer.test_freq=2",
        "data.val_max_samples=2",
        "data.train_batch_size=2",
        workers=workers,
    )
    tokenizer, stock = AutoTokenizer.from_pretrained(judge), plain.load(judge)
    lines = run.responses(2) + run.lines("validation/2.jsonl")
    for line in lines:
        messages = question_about(line["output"])
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([prompt])
        reply = stock.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4)[0, len(prompt) :]
        assert (line["verdict"] or "").split() == tokenizer.decode(reply, skip_special_tokens=True).split()
        assert line["score"] == len((line["verdict"] or "").split())
        assert line["sampled_tokens"] <= 6 and (line["without_the_secret"], line["too_cold"]) == (404, 400)
    assert len({line["verdict"] for line in lines}) > 1


@pytest.mark.parametrize("name", ["hangs", "keeps_asking"])
def test_a_function_that_hangs_beside_a_judge_is_named(name, judge, train):
    with pytest.raises(RewardError, match=rf"(?s){name}.*reward\.timeout_s"):
        train(*with_judge(judge), f"{FUNCTION}.name={name}", "reward.timeout_s=0.5")


@pytest.mark.parametrize(
    ("setting", "message"),
    [(f"{FUNCTION}.name=alone", "no reward function has the parameter"), ("reward.num_workers=0", "serves the judge")],
)
def test_a_judge_that_nothing_could_call_is_refused(setting, message, judge, train):
    with pytest.raises(RefusedError, match=message):
        train(*with_judge(judge), setting)


def test_a_judge_needs_no_classifier_in_its_family(judge, tiny, tmp_path):
    folder = save_family(tmp_path / "granite", "Granite", vocab_size=len(WORDS))
    AutoTokenizer.from_pretrained(judge).save_pretrained(folder)
    inputs = run_preflight(load_config(tiny.overrides(tmp_path, *with_judge(folder)))).context.inputs
    assert inputs.judge.model.config.model_type == "granite"
