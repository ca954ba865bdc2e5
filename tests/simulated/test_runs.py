"""Whole runs with `trainer.device=cuda`, on two simulated ranks. They are no GPU runs, and say nothing of speed."""

import json

import pytest

from tests.agents.chat import chat_overrides, save_chat_model, verl_tool
from tests.models.families import save_family
from tests.pictures.families import picture_overrides, save_picture_rows, save_vision_model
from tests.reward.test_groups_and_judges import with_judge
from tests.runs import ACTOR, MODEL, ROLLOUT, Run, ahead, relative_gap
from tests.simulated.conftest import PLUGIN
from tests.tiny import save_model
from tests.trainer.test_sft import CONVERSATIONS, save
from verl_lite import ClusterError
from verl_lite.controller import register
from verl_lite.sft.keys import load_sft_config
from verl_lite.sft.trainer import SftTrainer

pytestmark = pytest.mark.simulated
# In fp32, the samples can be the same as on a CPU. The second step's show that the first update was right too.
EXACT = ("trainer.precision=fp32", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9", "critic.optim.clip_grad=1e9")
# Tracing takes most of a tiny run's time, so most runs capture plain layers.
UNCOMPILED = (f"{ACTOR}.use_torch_compile=false", f"{ROLLOUT}.enforce_eager=true")
SMALL = ("data.train_batch_size=4", f"{ACTOR}.ppo_max_token_len_per_gpu=40")
PPO = ("algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=true", "critic.ppo_max_token_len_per_gpu=40")
FSDP = (f"{ACTOR}.fsdp_config", "actor_rollout_ref.ref.fsdp_config", "critic.fsdp")
OFFLOAD = [f"{section}.{key}=true" for section in FSDP for key in ("param_offload", "optimizer_offload")]
OFFLOAD_POLICY = [f"{section}.offload_policy=true" for section in FSDP]
SPREAD = (f"{ACTOR}.expert_parallel_size=2", *UNCOMPILED)
MIXTURES = ("Qwen3-MoE", "Mixtral", "DeepSeek-V3", "gpt-oss")
FEATURES = {
    "PPO": [*PPO, *UNCOMPILED],
    "Ulysses": [
        f"{ACTOR}.ulysses_sequence_parallel_size=2",
        f"{MODEL}.enable_gradient_checkpointing=true",
        f"{ACTOR}.fsdp_config.keep_gathered=false",
        *UNCOMPILED,
    ],
    "offload": [*PPO, *OFFLOAD, *UNCOMPILED],
    "offload_policy": [*PPO, *OFFLOAD_POLICY, *UNCOMPILED],
    "LoRA": [f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true", *OFFLOAD, *UNCOMPILED],
    "separate_async": [
        *ahead("separate_async", 0),
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=0.1",
        *UNCOMPILED,
    ],
}


class Meter:
    @register()
    def moved(self):
        from tests.simulated.memory import usage

        return usage.bytes_moved, usage.pageable_bytes_moved


@pytest.fixture(autouse=True)
def no_fast_path_falls_back(caplog):
    caplog.set_level("INFO")
    yield
    assert [record.message for record in caplog.get_records("call") if " is off" in record.message] == []


def samples(run, step):
    return sorted((line["prompt_ids"], line["response_ids"]) for line in run.responses(step))


def assert_as_on_cpu(simulated, on_cpu, roles=("actor",)):
    assert [samples(simulated, step) for step in (1, 2)] == [samples(on_cpu, step) for step in (1, 2)]
    for role in roles:
        assert relative_gap(simulated.first_gradient(role), on_cpu.first_gradient(role)) < 1e-4
        assert relative_gap(simulated.saved(2, role), on_cpu.saved(2, role)) < 1e-3


def test_a_judge(train_on, tmp_path):
    settings = [*EXACT, *SMALL, *UNCOMPILED, *with_judge(save_chat_model(tmp_path, initializer_range=0.5))]
    settings += ["data.train_batch_size=2", "reward.reward_model.fsdp.param_offload=true"]
    settings += ["reward.custom_reward_function.name=compute_score"]
    assert_as_on_cpu(train_on("cuda", *settings), train_on("cpu", *settings))


def test_supervised_fine_tuning(train_on, tmp_path):
    rows = save(tmp_path / "chats.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    settings = [
        f"model.path={save_chat_model(tmp_path / 'model')}",
        f"data.train_files={rows}",
        *EXACT[:3],
        UNCOMPILED[0],
    ]
    settings += ["data.train_batch_size=4", "data.max_length=64", "trainer.total_epochs=1", "trainer.n_gpus_per_node=2"]
    for device, more in (("cuda", [PLUGIN]), ("cpu", [])):
        where = [f"trainer.device={device}", f"trainer.default_local_dir={tmp_path / device}"]
        SftTrainer(load_sft_config([*settings, *where, *more])).fit()
    assert relative_gap(Run(tmp_path / "cuda").first_gradient(), Run(tmp_path / "cpu").first_gradient()) < 1e-4


def test_grpo_on_every_fast_path(train_on, caplog):
    assert_as_on_cpu(train_on("cuda", *EXACT, *SMALL), train_on("cpu", *EXACT, *SMALL))
    assert "The actor runs with triton_flash attention, fused log-probs, compiled layers." in caplog.text
    assert " in prefill, Triton attention, compiled layers, compiled sampling, CUDA graphs." in caplog.text


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_the_cpus_samples_and_gradient(feature, train_on):
    simulated, on_cpu = (train_on(device, *EXACT, *SMALL, *FEATURES[feature]) for device in ("cuda", "cpu"))
    assert_as_on_cpu(simulated, on_cpu, ["actor", "critic"] if PPO[0] in FEATURES[feature] else ["actor"])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("Qwen3-MoE", [f"{ROLLOUT}.top_k=3"], marks=pytest.mark.slow),
        ("Qwen3.5-MoE with vision", [*SPREAD, *OFFLOAD, f"{ACTOR}.ulysses_sequence_parallel_size=2"]),
        *[pytest.param(name, [*SPREAD, *OFFLOAD_POLICY], marks=pytest.mark.slow) for name in MIXTURES],
        pytest.param("Qwen3-MoE", [f"{MODEL}.lora_rank=4", *OFFLOAD_POLICY, *UNCOMPILED], marks=pytest.mark.slow),
    ],
)
def test_experts_replay_and_hybrids(name, settings, train_on, tmp_path):
    file = save_family(tmp_path, name) / "config.json"
    # Left to choose, transformers asks the device, and Dynamo cannot trace the simulated one's answer.
    file.write_text(json.dumps(json.loads(file.read_text()) | {"experts_implementation": "grouped_mm"}))
    settings = [*EXACT, *SMALL, f"{MODEL}.path={tmp_path}", *settings]
    simulated = train_on("cuda", *settings)
    assert_as_on_cpu(simulated, train_on("cpu", *settings))
    assert simulated.metrics[0]["actor/router_replay/changed_tokens"] == 0


def test_pictures(train_on, tmp_path):
    settings = picture_overrides(save_vision_model(tmp_path / "model", "Qwen3-VL"), save_picture_rows(tmp_path))
    settings += [*EXACT, *UNCOMPILED, "trainer.total_training_steps=2"]
    assert_as_on_cpu(train_on("cuda", *settings), train_on("cpu", *settings))


def test_a_tool_run(train_on, tmp_path):
    settings = [*EXACT, *SMALL, *UNCOMPILED, *chat_overrides(tmp_path), *verl_tool(tmp_path)]
    settings.append(f"{ACTOR}.ppo_max_token_len_per_gpu=100")
    simulated = train_on("cuda", *settings)
    assert_as_on_cpu(simulated, train_on("cpu", *settings))
    assert simulated.metrics[0]["tools/call_frequency"] > 0


@pytest.mark.parametrize(("first", "second"), [(OFFLOAD, OFFLOAD_POLICY), ([], OFFLOAD)], ids=["offloaded", "resident"])
def test_a_save_and_a_resume_under_other_offload(first, second, train_on, tmp_path):
    settings = [*EXACT, *SMALL, *UNCOMPILED]
    train_on("cuda", *settings, *first, "trainer.total_training_steps=1", folder=tmp_path)
    resumed = train_on("cuda", *settings, *second, folder=tmp_path)
    assert len(resumed.events("resume")) == 1
    assert_as_on_cpu(resumed, train_on("cpu", *settings))


def test_offloaded_weights_travel_pinned_and_once_for_all_mini_batches(train_on, tmp_path):
    model = save_model(tmp_path, intermediate_size=4096)
    shard = (model / "model.safetensors").stat().st_size / 2
    settings = [*UNCOMPILED, f"{MODEL}.path={model}", f"{ACTOR}.fsdp_config.param_offload=true", *SMALL]

    def moved(*more):
        train_on.workers().add_role("meter", Meter)
        before = train_on.workers()["meter"].moved()[0]
        train_on("cuda", *settings, f"{ACTOR}.ppo_mini_batch_size=1", *more)
        return [(now - then) / shard for now, then in zip(train_on.workers()["meter"].moved()[0], before, strict=True)]

    train_on("cuda", *settings, "trainer.total_training_steps=1")
    one_step, two_steps = moved("trainer.total_training_steps=1"), moved()
    # They come for the sync, the old log-probs and the four updates, and go back once.
    assert two_steps[0] - one_step[0] == pytest.approx(4, abs=0.05)
    assert two_steps[1] - one_step[1] < 0.05


def test_a_driver_that_sees_no_gpu_refuses_before_a_model_loads(train_on, monkeypatch, tmp_path):
    monkeypatch.setattr("verl_lite.preflight.machine.smallest_gpu_bytes", lambda: None)
    monkeypatch.setattr("verl_lite.preflight.workers.smallest_gpu_bytes", lambda: None)
    with pytest.raises(ClusterError, match=r"(?s)does not fit.*use .*kv_cache_gb=null"):
        train_on("cuda", f"{ROLLOUT}.kv_cache_gb=100")
