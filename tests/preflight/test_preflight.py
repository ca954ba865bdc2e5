import json
import re
import shutil
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.runs import ACTOR, MODEL, ROLLOUT
from tests.tiny import save_model
from verl_lite import load_config
from verl_lite.cli import train
from verl_lite.controller import cluster
from verl_lite.preflight import machine, run_preflight

EIGHT = "trainer.n_gpus_per_node=8"
ULYSSES = f"{ACTOR}.ulysses_sequence_parallel_size"


@pytest.fixture
def refusal(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cluster, "connect", lambda *_: pytest.fail("Ray was asked for before the refusal"))

    def run(*overrides):
        assert train.main(tiny.overrides(tmp_path / "run", *overrides)) == 2
        message = capsys.readouterr().err
        assert "Traceback" not in message and not (tmp_path / "run").exists()
        return message

    return run


def test_28_heads_and_4_kv_heads_on_8_ranks(refusal, tiny, tmp_path):
    model = (
        f"{MODEL}.path={save_model(tmp_path / 'model', num_attention_heads=28, hidden_size=224, num_key_value_heads=4)}"
    )
    message = refusal(model, EIGHT, f"{ULYSSES}=8")
    assert "28 attention heads and 4 KV heads" in message and "8 ranks: 1, 2, 4." in message
    assert run_preflight(load_config(tiny.overrides(tmp_path, model, EIGHT, message.splitlines()[-1].strip())))


def test_tensor_parallel_heads_are_checked_where_a_job_is_submitted(tiny, tmp_path, capsys):
    from verl_lite.cli.main import main

    settings = [EIGHT, f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.tensor_model_parallel_size=8"]
    assert main(["submit", "--dry-run", *tiny.overrides(tmp_path, *settings)]) == 2
    assert "tensor_model_parallel_size=8: the model has 4 attention heads" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "told"),
    [
        (f"{MODEL}.path=/no/such/model", "no model folder at /no/such/model"),
        (f"{MODEL}.external_lib=no_such_module", "does not import"),
        ("data.max_response_length=249", "8 + 249 = 257, but the context"),
        ("data.train_batch_size=304", "300 usable training rows, fewer than one batch"),
        ("data.max_prompt_length=3", "train.jsonl, row 1"),
        ("data.use_chat_template=true", "template"),
        ("data.val_files=missing.parquet", "missing.parquet"),
        ("reward.custom_reward_function.path=null", "No scorer for the data source 'copy'"),
        ("reward.custom_reward_function.name=absent", "absent"),
        ("trainer.rollout_data_dir=/dev/null/dumps", "rollout_data_dir=/dev/null/dumps cannot be written"),
    ],
)
def test_a_bad_input_is_named(override, told, refusal):
    assert told in refusal(override)


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_vllm_is_never_swapped_for_another_engine(refusal):
    assert 'pip install ".[vllm]"' in refusal(f"{ROLLOUT}.name=vllm")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is visible")
def test_a_gpu_launch_is_not_moved_to_the_cpu_unasked(refusal):
    assert "set trainer.device=cpu" in refusal("trainer.device=auto", EIGHT)


def test_ulysses_on_recurrent_layers(refusal, tmp_path):
    model = save_model(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"])
    message = refusal(f"{MODEL}.path={model}", EIGHT, f"{ULYSSES}=2")
    assert "because it has conv layers. Use 1." in message


def test_a_critic_with_another_vocabulary(refusal, tmp_path):
    critic = save_model(tmp_path / "critic")
    tokenizer = json.loads((critic / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 4, "b": 3}
    (critic / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "another vocabulary" in refusal("algorithm.adv_estimator=gae", f"critic.model.path={critic}")


def test_a_models_own_code_does_not_run_unasked(refusal, tmp_path):
    model = save_model(tmp_path / "model")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (model / "config.json").write_text(json.dumps(own))
    (model / "own.py").write_text(f"open('{tmp_path}/ran', 'w')")
    assert "trust_remote_code" in refusal(f"{MODEL}.path={model}")
    assert not (tmp_path / "ran").exists()


def test_a_reward_model_must_be_a_classifier_with_that_label(refusal, tiny, tmp_path):
    classifier = save_model(tmp_path / "model", auto_class=AutoModelForSequenceClassification)
    enable, path = "reward.reward_model.enable=true", "reward.reward_model.model_path"
    assert "not a sequence classifier" in refusal(enable, f"{path}={tiny.model}")
    assert "LABEL_1" in refusal(enable, f"{path}={classifier}", "reward.reward_model.label=good")


def test_dockers_default_shared_memory(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert "--shm-size" in refusal() or not machine.SHARED_MEMORY.is_dir()


def test_a_model_that_will_not_fit_is_refused_without_loading_it(refusal):
    huge = f"{MODEL}.override_config={{hidden_size: 65536, intermediate_size: 4000000}}"
    assert re.search(r"does not fit.* needs \d{5}\.\d GiB.*lora_rank", refusal(huge))
