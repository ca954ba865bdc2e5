"""What the pre-flight chooses for a GPU. Only the device's name and size are made up."""

from types import SimpleNamespace

import pytest
import torch

from tests.engine.test_architectures import PACKED, engine_for, requests
from tests.runs import ACTOR, MODEL, ROLLOUT, ahead
from tests.tiny import save_model
from verl_lite import ClusterError, load_config
from verl_lite.config.keys import is_set
from verl_lite.config.loading import config_to_yaml
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import OptimConfig
from verl_lite.engine.memory import GIB
from verl_lite.preflight import run_preflight
from verl_lite.preflight.memory import activation_bytes
from verl_lite.run.manifest import Manifest

BUDGET, RECOMPUTE = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{MODEL}.enable_gradient_checkpointing"
GATHERED, LOG_PROB_BUDGET = f"{ACTOR}.fsdp_config.keep_gathered", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
# Qwen2.5's widths, depths and heads.
SIZES = {"0.5B": (896, 4864, 24, 14, 2, 64), "7B": (3584, 18944, 28, 28, 4, 128)}
NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


@pytest.fixture
def on_gpus(tiny, tmp_path, monkeypatch):
    def preflight(size, gpus, gib, *more):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB))
        shape = dict(zip(NAMES, SIZES[size], strict=True)) | {"vocab_size": 151936, "max_position_embeddings": 32768}
        settings = [f"{MODEL}.override_config.{name}={value}" for name, value in shape.items()]
        settings += ["trainer.device=cuda", "data.train_batch_size=256", "data.max_response_length=1016"]
        return run_preflight(load_config(tiny.overrides(tmp_path, *settings, *more)))

    return preflight


@pytest.mark.parametrize(
    ("size", "gpus", "gib", "recomputes", "gathered"),
    [
        ("0.5B", 1, 80, False, True),
        ("0.5B", 1, 22, True, True),
        ("7B", 8, 80, True, False),
        ("7B", 8, 180, False, True),
    ],
)
def test_the_choice_fits_and_the_banner_says_it(on_gpus, size, gpus, gib, recomputes, gathered):
    passed = on_gpus(size, gpus, gib)
    actor = passed.context.config.actor_rollout_ref.actor
    assert (passed.context.chosen[RECOMPUTE], actor.fsdp_config.keep_gathered) == (recomputes, gathered)
    assert (
        4096
        <= actor.ppo_max_token_len_per_gpu
        == passed.context.chosen[BUDGET]
        == passed.context.chosen[LOG_PROB_BUDGET]
    )
    assert gib / 2 < passed.memory_gib <= 0.85 * gib
    assert f"  {BUDGET}={passed.context.chosen[BUDGET]}\n" in passed.describe()


def test_what_the_user_set_stays_even_at_its_default(on_gpus):
    passed = on_gpus("0.5B", 1, 40, f"{BUDGET}=16384")
    assert passed.context.chosen == {RECOMPUTE: True, GATHERED: True}
    assert passed.context.config.actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu == 16384
    assert on_gpus("0.5B", 1, 80, f"{RECOMPUTE}=true").context.chosen[BUDGET] == 32768
    assert BUDGET not in on_gpus("0.5B", 1, 80, f"{ACTOR}.ppo_micro_batch_size_per_gpu=4").context.chosen


def test_a_chosen_budget_holds_the_longest_sequence(on_gpus):
    assert on_gpus("7B", 4, 40, "data.max_response_length=15000").context.chosen[BUDGET] == 15008


def test_a_resume_keeps_the_choice_for_as_long_as_it_fits(on_gpus, tmp_path):
    earlier, checkpoint = on_gpus("0.5B", 1, 40).context.chosen, tmp_path / "global_step_1"
    checkpoint.mkdir()
    Manifest({"chosen": earlier}, {}, "", {}).write(checkpoint)
    assert (
        on_gpus("0.5B", 1, 80).context.chosen
        == earlier
        != on_gpus("0.5B", 1, 80, "trainer.resume_mode=disable").context.chosen
    )
    assert on_gpus("0.5B", 1, 24).memory_gib <= 0.85 * 24


def test_a_vllm_share_that_does_not_fit_beside_the_training_state_is_warned_of(on_gpus, monkeypatch, caplog):
    monkeypatch.setattr("verl_lite.preflight.settle.find_spec", lambda _: True)
    on_gpus("7B", 2, 80, f"{ACTOR}.fsdp_config.optimizer_offload=true")
    assert "vLLM may not fit" not in caplog.text
    assert on_gpus("7B", 2, 80).memory_gib > 80
    assert "vLLM may not fit: the training state keeps an estimated 43 GiB of each 80 GiB GPU" in caplog.text


def test_a_run_that_only_validates_is_not_charged_for_an_update(tiny, tmp_path):
    def estimate(*settings):
        return run_preflight(load_config(tiny.overrides(tmp_path, *settings))).memory_gib

    large, only = "data.train_batch_size=256", "trainer.val_only=true"
    assert estimate(large, only) == estimate(only) < estimate() < estimate(large)


def test_a_cpu_keeps_the_defaults_and_a_saved_config_leaves_nothing_open(tiny, tmp_path):
    passed = run_preflight(load_config(tiny.overrides(tmp_path)))
    assert (
        passed.context.chosen == {} and passed.context.config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu == 16384
    )
    (tmp_path / "saved.yaml").write_text(config_to_yaml(passed.context.config))
    assert not is_set(passed.context.config, BUDGET) and is_set(load_config([], f"{tmp_path}/saved.yaml"), BUDGET)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_the_estimate_covers_what_a_layer_keeps(model_type, tmp_path):
    def kept_bytes(layers):
        kinds = {"layer_types": ["full_attention"] * layers} if model_type == "gemma3_text" else {}
        shape = PACKED[model_type] | kinds | {"num_hidden_layers": layers, "intermediate_size": 512}
        engine, storages = engine_for(save_model(tmp_path / str(layers), model_type, **shape), optim=OptimConfig()), {}
        engine.head.to(torch.bfloat16)
        pack = engine.head.prepare(batch, PassPlan(), torch.device("cpu"))

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            engine.head(pack)
        weights = {weight.data_ptr() for weight in engine.head.parameters()}
        kept = sum(tensor.untyped_storage().nbytes() for at, tensor in storages.items() if at not in weights)
        return kept / pack.input_ids.numel(), engine.head.model.config

    batch = requests()
    batch = batch.with_columns(response_ids=batch["prompt_ids"])
    (one, _), (two, config) = kept_bytes(1), kept_bytes(2)
    assert 0.5 < (two - one) / activation_bytes(config, 2) <= 1


@pytest.mark.parametrize(
    ("trainer", "rollout", "split"), [("null", "null", (4, 4)), ("null", 6, (2, 6)), (2, "null", (2, 2))]
)
def test_a_separate_rollout_shares_one_machines_gpus_with_the_trainer(on_gpus, trainer, rollout, split):
    config = on_gpus(
        "0.5B", 8, 80, f"trainer.n_gpus_per_node={trainer}", *ahead("separate_async", 1, rollout)
    ).context.config
    assert (config.trainer.n_gpus_per_node, config.rollout_layout[1]) == split


def test_two_groups_that_need_more_gpus_than_there_are_are_refused(on_gpus):
    with pytest.raises(ClusterError, match=r"needs 10 GPUs .* only 8"):
        on_gpus("0.5B", 8, 80, "trainer.n_gpus_per_node=8", *ahead("separate_async", 1, 2))
