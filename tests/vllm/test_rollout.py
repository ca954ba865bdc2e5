"""The trainer on real vLLM. `make test-vllm` installs it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.agents.chat import MULTI_TURN, chat_overrides, environment
from tests.agents.test_outside_training import FORGETFUL
from tests.episodes.versions import assert_each_token_has_its_versions_log_prob, record_sequences
from tests.models.families import quantize, save_family
from tests.pictures.families import picture_overrides, save_picture_rows, save_vision_model
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, Run, ahead
from tests.tiny import EOS, save_model, save_moe_with_a_router_bias, save_rows
from verl_lite import ModelError, WorkerError, load_config
from verl_lite.cli.main import main
from verl_lite.doctor.task import save_task, task_config
from verl_lite.doctor.training import check_training, installed_engines
from verl_lite.preflight import run_preflight

pytestmark = pytest.mark.vllm
GAP = "training/rollout_log_probs_diff_max"
PLANTED = f"{MODEL}.external_lib=tests.vllm.planted"
FOR_EXPORT = ("trainer.save_freq=4", "trainer.test_freq=4")


@pytest.fixture(autouse=True)
def no_run_leaves_shared_memory():
    before = set(os.listdir("/dev/shm"))
    yield
    assert set(os.listdir("/dev/shm")) <= before


@pytest.fixture
def train_on_vllm(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    # The same long prompts in every step, so that a prefix cache that was not reset would show.
    prompts = save_rows(tmp_path / "long.jsonl", [letter + "abcdefg" * 20 for letter in "abcd"])
    settings = [f"data.train_files={prompts}", "data.train_batch_size=4", "data.max_prompt_length=150", *VARIED]
    settings += [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.kv_cache_gb=0.1", f"{ROLLOUT}.gpu_memory_utilization=0.1"]
    return lambda *more, **how: train(*settings, "trainer.total_training_steps=4", *more, fresh=True, **how)


@pytest.mark.parametrize(("workers", "tensor_parallel"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_rollout_and_trainer_agree_after_each_update(workers, tensor_parallel, train_on_vllm):
    settings = [f"{ROLLOUT}.tensor_model_parallel_size={tensor_parallel}", f"{ROLLOUT}.temperature=0.7"]
    run = train_on_vllm(*settings, "data.val_max_samples=7", "trainer.test_freq=4", workers=workers)
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 4
    assert len(run.lines("validation/4.jsonl")) == 7
    responses = [tuple(line["response_ids"]) for line in run.responses()]
    assert len(set(responses)) > 8
    assert all(EOS not in response[:-1] and (response[-1] == EOS or len(response) == 6) for response in responses)


@pytest.mark.parametrize(("mode", "tensor_parallel"), [("colocate_async", 1), ("separate_async", 2)])
def test_paused_responses_go_on_under_new_weights(mode, tensor_parallel, train_on_vllm, tiny, monkeypatch):
    taken = record_sequences(monkeypatch)
    settings = [*ahead(mode, 3, tensor_parallel), f"{ROLLOUT}.tensor_model_parallel_size={tensor_parallel}"]
    settings += ["data.max_response_length=40", f"{ROLLOUT}.max_num_seqs=12", "trainer.save_freq=1"]
    run = train_on_vllm(*settings, f"{ROLLOUT}.ignore_eos=true", "trainer.test_freq=4", "data.val_max_samples=3")
    assert_each_token_has_its_versions_log_prob(taken, run, tiny.model, tolerance=1e-3)


def saving(*args, **kwargs):
    return lambda folder: save_model(folder, *args, **kwargs)


# How each model is made, a tensor for vLLM to skip, and one for it to load wrongly.
MODELS = {
    "tied": (saving(tie_word_embeddings=True, vocab_size=4096), "layers.1.mlp.down_proj", "layers.0.self_attn.v_proj"),
    "mixtral": (saving("mixtral", num_local_experts=4), "block_sparse_moe.gate", "experts.2.w2"),
    "router bias": (save_moe_with_a_router_bias, "e_score_correction_bias", "e_score_correction_bias"),
    "transformers backend": (saving("smollm3"), "model.norm", "layers.1.mlp.up_proj"),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_trains_and_saves(name, train_on_vllm, tmp_path):
    exports = ["trainer.save_freq=4", f"{ACTOR}.checkpoint.save_contents=[hf_model]"]
    run = train_on_vllm(f"{MODEL}.path={MODELS[name][0](tmp_path / 'model')}", f"{ACTOR}.entropy_coeff=0.1", *exports)
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 4


@pytest.mark.parametrize("name", MODELS)
def test_a_tensor_that_vllm_skips_or_loads_wrongly_stops_the_run(name, train_on_vllm, tmp_path, monkeypatch):
    save, skipped, wrong = MODELS[name]
    model = f"{MODEL}.path={save(tmp_path / 'model')}"
    monkeypatch.setenv("VLLM_PLANTED", f"skip:{skipped}")
    with pytest.raises(WorkerError, match=f"were not loaded.*{skipped.rpartition('.')[2]}"):
        train_on_vllm(model, PLANTED)
    monkeypatch.setenv("VLLM_PLANTED", f"wrong:{wrong}")
    with pytest.raises(ModelError, match="vllm rollout does not compute what the trainer does"):
        train_on_vllm(model, PLANTED)


def test_a_prefix_cache_that_cannot_be_reset_stops_the_run(train_on_vllm, monkeypatch):
    monkeypatch.setenv("VLLM_PLANTED", "stuck cache")
    with pytest.raises(WorkerError, match="could not reset its prefix cache"):
        train_on_vllm(PLANTED)


def test_the_gap_shows_a_skipped_sync(train_on_vllm, monkeypatch):
    monkeypatch.setenv("VLLM_PLANTED", "stale")
    assert [line[GAP] < 1e-3 for line in train_on_vllm(PLANTED).metrics] == [True, False, False, False]


def test_a_worker_killed_during_generation_is_reported(train_on_vllm, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PLANTED", "kill")
    with pytest.raises(WorkerError):
        train_on_vllm(PLANTED, f"{ROLLOUT}.tensor_model_parallel_size=2", workers=2, folder=tmp_path / "run")
    failure = Run(tmp_path / "run").failure
    assert [failure[key] for key in ("kind", "rank", "method", "signal")] == ["died", 1, "rollout.generate", "SIGKILL"]


def assert_vllm_loads_the_export(run, out, **arguments):
    """A fresh vLLM gives the answer of the last validation."""
    assert main(["export", str(run.folder), "--out", str(out)]) == 0
    line = run.lines("validation/4.jsonl")[0]
    arguments |= {"dtype": "float32", "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.1}
    script = f"""
import os
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo")
from vllm import LLM, SamplingParams
llm = LLM("{out}", enforce_eager=True, **{arguments})
(result,) = llm.generate({{"prompt_token_ids": {line["prompt_ids"]}}}, SamplingParams(temperature=0, max_tokens=6))
print("greedy", list(result.outputs[0].token_ids))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"greedy {line['response_ids']}" in output.stdout, output.stderr[-2000:]


def test_lora_reaches_vllm_and_vllm_loads_the_export(train_on_vllm, tmp_path):
    run = train_on_vllm(f"{MODEL}.lora_rank=4", f"{ROLLOUT}.top_k=5", f"{ACTOR}.optim.lr=1e-2", *FOR_EXPORT)
    assert max(line[GAP] for line in run.metrics) < 1e-3
    assert_vllm_loads_the_export(run, tmp_path / "out")


def test_a_mixture_of_experts_in_fp8_trains_and_vllm_loads_the_export(train_on_vllm, tmp_path):
    model = save_family(tmp_path / "model", "Qwen3-MoE")
    quantize(model, shutil.copytree(model, tmp_path / "exact"), "fp8")
    run = train_on_vllm(f"{MODEL}.path={model}", *FOR_EXPORT)
    assert max(line[GAP] for line in run.metrics) < 1e-3
    assert_vllm_loads_the_export(run, tmp_path / "out")


def test_a_multimodal_model_trains_and_vllm_loads_the_export(train_on_vllm, tmp_path):
    """The tiny tokenizer has no tokens for images, so vLLM cannot build their processor."""
    run = train_on_vllm(f"{MODEL}.path={save_family(tmp_path / 'model', 'Gemma 3 with vision')}", *FOR_EXPORT)
    assert max(line[GAP] for line in run.metrics) < 1e-3
    assert_vllm_loads_the_export(run, tmp_path / "out", language_model_only=True)


def test_episodes_with_several_turns_and_a_stop_string(train_on_vllm, tmp_path):
    settings = [*chat_overrides(tmp_path), *environment("Chatty"), f"{ROLLOUT}.stop=a"]
    settings += [
        f"{ROLLOUT}.tensor_model_parallel_size=2",
        f"{MULTI_TURN}.max_turn_length=14",
        "data.max_response_length=90",
    ]
    run = train_on_vllm(*settings, workers=2)
    assert [line[GAP] < 1e-3 and line["num_turns/min"] >= 4 for line in run.metrics] == [True] * 4
    turns = [
        one["content"].split() for line in run.responses() for one in line["messages"] if one["role"] == "assistant"
    ]
    assert any("a" in turn for turn in turns) and not any("a" in turn[:-1] for turn in turns)


def test_an_outside_agent_that_drops_its_history(train_on_vllm, tmp_path):
    chat = chat_overrides(tmp_path)
    run = train_on_vllm(*chat, *FORGETFUL, "trainer.total_training_steps=2")
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 2
    assert max(line["episodes/sequences/max"] for line in run.metrics) == 2


def test_the_doctor_trains_with_vllm_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    save_task(tmp_path)
    config = task_config(load_config(["trainer.device=cpu", "trainer.n_gpus_per_node=1"]), tmp_path)
    assert installed_engines() == ["hf", "vllm"] and check_training(config, "vllm").status == "pass"


@pytest.mark.parametrize(("family", "method", "ranks"), [("gpt-oss", "mxfp4", 2), ("DeepSeek-V3", None, 1)])
def test_families_whose_weights_vllm_stacks_or_derives(family, method, ranks, train_on_vllm, tmp_path):
    # vLLM needs DeepSeek's published sizes of a head, and two keys that transformers does not read.
    published = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    published |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "initializer_range": 0.05}
    model = save_family(tmp_path / "model", family, **({} if method else published))
    if method:
        quantize(model, shutil.copytree(model, tmp_path / "exact"), method)
    settings = [f"{MODEL}.path={model}", f"{ROLLOUT}.tensor_model_parallel_size={ranks}", "trainer.precision=bf16"]
    run = train_on_vllm(*settings, f"{ACTOR}.optim.lr=3e-3", workers=ranks)
    print([line["training/rollout_log_probs_diff_mean"] for line in run.metrics])
    assert [line["training/rollout_log_probs_diff_mean"] < 0.05 for line in run.metrics] == [True] * 4


def test_log_probs_hold_the_temperature_and_not_the_truncation_also_under_yarn(train_on_vllm, tmp_path):
    """The prompts are longer than the model's own context, and validation has another temperature."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = save_model(tmp_path / "model", max_position_embeddings=64, rope_parameters=rope, initializer_range=0.1)
    settings = [f"{MODEL}.path={model}", f"+{MODEL}.override_config.rope_scaling={{type: yarn, factor: 4.0}}"]
    settings += [f"{ROLLOUT}.temperature=0.4", f"{ROLLOUT}.top_k=2", "algorithm.rollout_correction.rollout_is=token"]
    settings += [f"{ROLLOUT}.val_kwargs={{do_sample: true, temperature: 1.5}}", "trainer.test_freq=1"]
    run = train_on_vllm(*settings, "data.val_max_samples=4", "trainer.total_training_steps=2")
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 2
    assert run.metrics[-1]["rollout_corr/rollout_is_mean"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "setting", "reason"),
    [
        ("Llama", f"{ROLLOUT}.temperature=2.5", "temperatures from 0.01 to 2"),
        ("Llama", f"{ROLLOUT}.val_kwargs={{do_sample: true, temperature: 0.001}}", "val_kwargs.temperature is 0.001"),
        ("Llama", f"+{MODEL}.override_config.rope_scaling={{type: dynamic, factor: 2.0}}", "dynamic RoPE"),
        ("Bamba, a Mamba hybrid", f"{ROLLOUT}.n=4", "does not implement BambaForCausalLM"),
    ],
)
def test_what_vllm_cannot_run_is_refused_at_the_preflight(family, setting, reason, tiny, tmp_path):
    settings = [f"{MODEL}.path={save_family(tmp_path / 'model', family)}", f"{ROLLOUT}.name=vllm", setting]
    with pytest.raises(ModelError, match=f"{reason}.*name=hf"):
        run_preflight(load_config(tiny.overrides(tmp_path, *settings)))


def test_an_export_keeps_a_generation_config_that_this_transformers_would_not_save(train, tmp_path):
    model = save_model(tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 1}')
    run = train(f"{MODEL}.path={model}", "trainer.save_freq=2", f"{ACTOR}.checkpoint.save_contents=[hf_model]")
    assert main(["export", str(run.folder), "--out", str(tmp_path / "out")]) == 0
    for folder in (tmp_path / "out", run.folder / "global_step_2/actor/huggingface"):
        assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.6


@pytest.mark.parametrize("name", ["Qwen3-VL", "SmolVLM", "Qwen2.5-VL"])
def test_pictures_are_not_expanded_again_and_a_new_tower_is_used(name, train_on_vllm, tmp_path):
    settings = picture_overrides(save_vision_model(tmp_path / "model", name), save_picture_rows(tmp_path))
    run = train_on_vllm(*settings, "trainer.total_training_steps=3", f"{ACTOR}.optim.lr=3e-3")
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 3


def test_truncated_sampling_is_renormalised_on_both_sides(train_on_vllm):
    settings = [f"{ROLLOUT}.top_p=0.6", f"{ROLLOUT}.min_p=0.2", f"{ROLLOUT}.temperature=0.7", "trainer.test_freq=2"]
    run = train_on_vllm(*settings, "data.val_max_samples=4")
    assert [line[GAP] < 1e-3 and 1 <= line["kept_tokens/mean"] < 7 for line in run.metrics] == [True] * 4


def test_vllms_own_drafting_keeps_the_log_probs(train_on_vllm):
    drafting = "speculative_config={method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 2}"
    run = train_on_vllm(f"+{ROLLOUT}.engine_kwargs.vllm.{drafting}", "trainer.total_training_steps=2")
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 2
