"""Experts that are spread over the ranks, against stock transformers."""

import pytest
import torch

from tests.models.families import save_family
from tests.models.test_families import check_export, gradient_gap
from tests.planted import plant
from tests.runs import ACTOR, MODEL, relative_gap
from tests.tiny import save_moe_with_a_router_bias
from verl_lite import ConfigError, ModelError, WorkerError, load_config

SIZE, ULYSSES = f"{ACTOR}.expert_parallel_size", f"{ACTOR}.ulysses_sequence_parallel_size"
QUICK = ((2, 1), (4, 2))
LAYOUTS = [
    pytest.param(size, ulysses, marks=[pytest.mark.slow] * ((size, ulysses) not in QUICK))
    for size in (1, 2, 4)
    for ulysses in (1, 2)
]


@pytest.mark.parametrize(("size", "ulysses"), LAYOUTS)
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "DeepSeek-V3", "gpt-oss"])
def test_the_gradient_is_the_stock_one_on_four_ranks(name, size, ulysses, one_step, tmp_path):
    model = save_family(tmp_path / "model", name)
    run = one_step(model, f"{SIZE}={size}", f"{ULYSSES}={ulysses}", workers=4)
    assert gradient_gap(run, model) < 1e-5 and run.metrics[0]["training/rollout_log_probs_diff_max"] < 1e-4
    assert run.metrics[0]["actor/router_replay/changed_tokens"] == 0


def test_a_rank_whose_expert_gets_no_token_and_the_export(one_step, tmp_path):
    model = save_moe_with_a_router_bias(tmp_path / "model")
    run = one_step(model, f"{SIZE}=4", f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", workers=4)
    assert run.metrics[0]["actor/expert_load/unused"] == 0.25
    assert gradient_gap(run, model) < 1e-5
    check_export(run, model, tmp_path / "export")


def test_a_run_resumes_at_other_sizes_with_a_critic_a_reference_and_clipping(one_step, tmp_path):
    model = save_family(tmp_path / "model", "Qwen3-MoE")
    settings = ["algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.optim.clip_grad=0.1"]
    whole = one_step(model, *settings, "trainer.total_training_steps=3", workers=1)
    layouts = [
        (4, f"{SIZE}=2", "critic.expert_parallel_size=4"),
        (2,),
        (4, f"{SIZE}=2", f"{ACTOR}.fsdp_config.fsdp_size=2"),
    ]
    for steps, (workers, *sizes) in enumerate(layouts, 1):
        more = [*settings, *sizes, f"trainer.total_training_steps={steps}"]
        parts = one_step(model, *more, workers=workers, folder=tmp_path / "run")
    for role in ("actor", "critic"):
        ours, expected = ({k: v for k, v in run.saved(3, role).items() if "exp_avg" in k} for run in (parts, whole))
        assert relative_gap(ours, expected) < 1e-3
    assert parts.metrics[0]["actor/grad_norm"] == pytest.approx(whole.metrics[0]["actor/grad_norm"], rel=1e-5)


@pytest.mark.parametrize("size", [2, 4])
def test_each_experts_adapter_trains_as_on_one_rank(size, one_step, tmp_path):
    model = save_family(tmp_path / "model", "Qwen3-MoE")
    settings = [f"{MODEL}.lora_rank=2", "trainer.total_training_steps=2", f"{ACTOR}.use_kl_loss=true"]
    alone = one_step(model, *settings, workers=1)
    spread = one_step(model, *settings, f"{SIZE}={size}", workers=4)
    ours, expected = (
        {k: v for k, v in run.saved(2).items() if "experts" in k and "exp_avg" in k} for run in (spread, alone)
    )
    assert all(map(torch.any, expected.values())) and relative_gap(ours, expected) < 1e-3
    assert spread.metrics[1]["training/rollout_log_probs_diff_max"] < 1e-4


def test_a_size_that_does_not_divide_is_refused(one_step, tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"expert_parallel_size: 3 does not divide the world size 8"):
        load_config(["trainer.n_gpus_per_node=8", f"+{ACTOR}.megatron.expert_model_parallel_size=3"])
    with pytest.raises(ConfigError, match=r"4 does not divide actor_rollout_ref.actor.fsdp_config.fsdp_size=2"):
        load_config(["trainer.n_gpus_per_node=8", f"{SIZE}=4", f"{ACTOR}.fsdp_config.fsdp_size=2"])
    with pytest.raises(ModelError, match=r"expert_parallel_size=4 does not divide the 6 experts .* These do: 1, 2, 3"):
        one_step(save_family(tmp_path / "model", "Qwen3-MoE", num_experts=6), f"{SIZE}=4", workers=4)
    with pytest.raises(ModelError, match="has no experts that can be spread"):
        one_step(tiny.model, f"{SIZE}=2")


@pytest.mark.long
@pytest.mark.parametrize(("fault", "kind"), [("kill", "died"), ("sleep", "stalled")])
def test_a_rank_that_is_lost_in_an_exchange_is_named(fault, kind, one_step, tmp_path):
    planted = plant(tmp_path / "run", fault, "exchange", call=20, rank=1)
    settings = [f"{SIZE}=2", planted, "watchdog.stall_timeout_s=4", "trainer.total_training_steps=5"]
    with pytest.raises(WorkerError) as caught:
        one_step(save_family(tmp_path / "model", "Qwen3-MoE"), *settings, folder=tmp_path / "run", fresh=True)
    failure = caught.value.failure
    assert (failure.kind, failure.rank, failure.method) == (kind, 1, "actor.update")
    assert fault == "kill" or "all_to_all" in str(caught.value)
