"""verl's own example launches, with only model, data, sizes, device, rollout engine and logger changed."""

import json
from contextlib import chdir

import pytest
import yaml
from transformers import AutoModelForSequenceClassification

from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, Run
from tests.tiny import save_model
from verl_lite.cli.main import main
from verl_lite.config.keys import value_of
from verl_lite.config.loading import load_config
from verl_lite.config.verl_names import current_name

LAUNCHES = ROOT.parent / "shared" / "reference" / "verl_launches.jsonl"
pytestmark = pytest.mark.skipif(not LAUNCHES.exists(), reason="verl's launches are not in ../shared/reference")
CHOSEN = (
    "ppo_trainer/run_deepseek7b_llm_sp2.sh",
    "ppo_trainer/run_qwen2-7b_rm_seq_balance.sh",
    "grpo_trainer/run_qwen3_8b_fsdp.sh",
    "grpo_trainer/run_qwen2_5-3b_gsm8k_grpo_lora.sh",
    "remax_trainer/run_qwen3_8b_fsdp.sh",
    "rloo_trainer/run_qwen3_8b_fsdp.sh",
    "reinforce_plus_plus_trainer/run_qwen2-7b_math_rf.sh",
    "reinforce_plus_plus_trainer/run_qwen2-7b_math_rf_baseline.sh",
    "cispo_trainer/run_qwen3_8b_fsdp.sh",
    "gmpo_trainer/run_qwen3_8b_fsdp.sh",
    "gpg_trainer/run_qwen3_8b_fsdp.sh",
    "gspo_trainer/run_qwen3_8b_fsdp.sh",
    "sapo_trainer/run_qwen3_8b_fsdp.sh",
    "dapo/test_dapo_7b_math_lora.sh",
)


def launches():
    return [json.loads(line) for line in LAUNCHES.read_text().splitlines()]


def test_the_exit_codes_of_check():
    codes = {"accept": {0}, "refuse": {2}}
    for launch in launches():
        assert main(["check", "--config-only", *launch["overrides"]]) in codes.get(launch["expect"], {0, 2})


@pytest.mark.parametrize("script", CHOSEN)
def test_it_trains_two_steps(script, train_as_given, tiny, tmp_path):
    theirs = [one for one in launches() if one["expect"] == "accept" and one["source"].endswith(script)][-1][
        "overrides"
    ]
    config, overlong = load_config(theirs), "reward.reward_kwargs"
    classifier = save_model(tmp_path / "classifier", auto_class=AutoModelForSequenceClassification, num_labels=1)
    smaller = {
        **dict.fromkeys((f"{MODEL}.path", "critic.model.path"), tiny.model),
        "reward.reward_model.model_path": classifier,
        **{f"data.{split}_files": f"{tiny.folder}/{split}.jsonl" for split in ("train", "val")},
        "reward.custom_reward_function.path": tiny.folder / "rewards.py",
        "data.train_batch_size": 8,
        **dict.fromkeys((f"{ACTOR}.ppo_mini_batch_size", "critic.ppo_mini_batch_size"), 4),
        **dict.fromkeys(("data.max_prompt_length", "data.max_response_length", f"{overlong}.max_resp_len"), 6),
        f"{overlong}.overlong_buffer_cfg.len": 3,
        **{key: min(value_of(config, key), 2) for key in parallel_sizes()},
        **{"trainer.device": "cpu", "trainer.nnodes": 1, "trainer.n_gpus_per_node": 2},
        **{f"{ROLLOUT}.name": "hf", f"{ROLLOUT}.tensor_model_parallel_size": 1},
        **{"trainer.logger": "console", "trainer.total_training_steps": 2, "trainer.default_local_dir": "run"},
    }
    kept = [override for override in theirs if current_name(override.lstrip("+").partition("=")[0]) not in smaller]
    with chdir(tmp_path):
        train_as_given([*kept, *(f"{key}={value}" for key, value in smaller.items())])
    run = Run(tmp_path / "run")
    assert [line["actor/grad_norm"] > 0 for line in run.metrics if line["step"]] == [True, True]
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["algorithm"] == config.algorithm.model_dump()


def parallel_sizes():
    roles = (ACTOR, "actor_rollout_ref.ref", "critic")
    return [f"{ACTOR}.fsdp_config.fsdp_size", *(f"{role}.ulysses_sequence_parallel_size" for role in roles)]
