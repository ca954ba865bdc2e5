"""What is particular to a mixture of experts."""

import pytest
import torch
from peft import PeftModel

from tests import plain
from tests.engine.test_architectures import engine_for, requests
from tests.models.families import save_family
from tests.models.test_families import gradient_gap
from tests.rollout.engines import groups, rollout_on
from tests.runs import ACTOR, MODEL, relative_gap
from verl_lite.cli.main import main
from verl_lite.config.plan import PassPlan
from verl_lite.errors import ModelError
from verl_lite.rollout.interface import Sampling, generate


def plain_routing(model, lines):
    """The routers' probabilities [layer, response token, expert], and the loads [layer, expert]."""
    rows = []
    for line in lines:
        layers = model(
            torch.tensor([line["prompt_ids"] + line["response_ids"]]), output_router_logits=True
        ).router_logits
        rows.append(torch.stack(layers)[:, len(line["prompt_ids"]) - 1 : -1])
    probs = torch.cat(rows, 1).softmax(-1)
    return probs, torch.nn.functional.one_hot(probs.topk(2).indices, 4).float().mean((1, 2)) * 4


@pytest.mark.parametrize(
    ("name", "workers", "split"),
    [
        ("Qwen3-MoE", 1, "ppo_max_token_len_per_gpu=999"),
        ("Qwen3-MoE", 2, "ppo_micro_batch_size_per_gpu=3"),
        ("gpt-oss", 2, "ulysses_sequence_parallel_size=2"),
        pytest.param("Qwen3.5-MoE with vision", 2, "ppo_micro_batch_size_per_gpu=5", marks=pytest.mark.slow),
    ],
)
def test_the_auxiliary_loss_and_the_loads_are_the_whole_mini_batchs(name, workers, split, one_step, tmp_path):
    folder = save_family(tmp_path, name)
    run = one_step(folder, f"{ACTOR}.router_aux_loss_coef=2", f"{ACTOR}.{split}", workers=workers)
    model, lines, metrics = plain.load(folder), run.responses(), run.metrics[0]
    probs, loads = plain_routing(model, lines)
    loss = (probs.mean(1) * loads).sum(1).mean()
    of_policy, added = (
        plain.policy_gradient(folder, lines, plain.grpo_advantages(lines)),
        plain.gradient_of(model, 2 * loss),
    )
    ours = {key: gradient - of_policy[key] for key, gradient in run.first_gradient().items()}
    assert relative_gap(ours, {key: 0 * ours[key] if added[key] is None else added[key] for key in ours}) < 1e-3
    expected = {
        "router_aux_loss": loss,
        "expert_load/max": loads.amax(1).mean(),
        "expert_load/min": loads.amin(1).mean(),
    }
    expected["expert_load/unused"] = (loads == 0).float().mean()
    assert {key: metrics[f"actor/{key}"] for key in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, rel=1e-4
    )


def test_the_loads_are_logged_without_the_loss_and_only_a_mixture_takes_it(one_step, tiny, tmp_path):
    model = save_family(tmp_path, "GLM-4 MoE")
    run = one_step(model)
    assert run.metrics[0]["actor/expert_load/max"] > 1 > run.metrics[0]["actor/expert_load/min"]
    assert "actor/router_aux_loss" not in run.metrics[0] and gradient_gap(run, model) < 1e-4
    with pytest.raises(ModelError, match="router_aux_loss_coef needs a mixture of experts"):
        one_step(tiny.model, f"{ACTOR}.router_aux_loss_coef=0.01")


def test_training_and_decoding_multiply_all_experts_in_grouped_products(tmp_path):
    engine, rollout, batch = engine_for(save_family(tmp_path, "Qwen3-MoE")), rollout_on(tmp_path), requests()
    for work in (
        lambda: engine.forward(batch.with_columns(response_ids=batch["prompt_ids"]), PassPlan(max_tokens=999)),
        lambda: generate(rollout, groups(Sampling(1), lengths=[1])),
    ):
        with torch.profiler.profile() as profile:
            work()
        assert sum(event.name == "aten::_grouped_mm" for event in profile.events()) == 4  # Two in each layer.


@pytest.mark.parametrize(
    ("name", "targets", "says"),
    [
        ("GLM-4 MoE", "all-linear", "gives each routed expert an adapter"),
        ("Qwen3-MoE", "[q_proj,v_proj]", "leaves the routed experts frozen"),
        ("Gemma 3 with vision", "[q_proj,v_proj]", "only its language model is trained"),
        pytest.param("gpt-oss", "all-linear", "leaves the routed experts frozen", marks=pytest.mark.slow),
        pytest.param("Qwen3.5-MoE with vision", "all-linear", "experts frozen", marks=pytest.mark.slow),
    ],
)
def test_lora_says_what_it_adapts_and_the_rollout_and_both_exports_get_it(
    name, targets, says, one_step, tmp_path, capsys
):
    model = save_family(tmp_path / "model", name)
    lora = (f"{MODEL}.lora_rank=4", f"{MODEL}.target_modules={targets}", f"{ACTOR}.optim.lr=0.02")
    run = one_step(model, *lora, f"{ACTOR}.use_kl_loss=true", "trainer.total_training_steps=2")
    assert says in "".join(capsys.readouterr())
    assert any(".experts." in key for key in run.weights(1)) == ("an adapter" in says)
    # The KL is about half the square of the change in log-probs, so a rollout without the adapter would be far off.
    assert run.metrics[1]["training/rollout_log_probs_diff_max"] < 1e-4 and run.metrics[1]["actor/kl_loss"] > 1e-6

    for out, *flags in (["merged"], ["adapter", "--adapter"]):
        assert main(["export", str(run.folder / "global_step_1"), "--out", str(tmp_path / out), *flags]) == 0
    adapted, line = PeftModel.from_pretrained(plain.load(model), tmp_path / "adapter"), run.responses(2)[0]
    assert not any("vision" in key and "lora" in key for key, _ in adapted.named_parameters())
    base, merged, with_adapter = (
        plain.log_probs_and_entropy(one, line["prompt_ids"], line["response_ids"])[0]
        for one in (plain.load(model), plain.load(tmp_path / "merged"), adapted)
    )
    assert (merged - with_adapter).abs().max() < 1e-4 < (merged - base).abs().max()
