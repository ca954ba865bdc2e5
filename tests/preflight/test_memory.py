"""What the pre-flight chooses for a GPU, and refuses. The models have real shapes; the devices are made up."""

import re
import shlex
from types import SimpleNamespace

import pytest
import torch

from tests.engine.test_architectures import PACKED, engine_for, requests
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, ahead
from tests.simulated.shapes import save_shape
from tests.tiny import save_model
from verl_lite import ClusterError, load_config
from verl_lite.config.keys import is_set
from verl_lite.config.loading import config_to_yaml
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import OptimConfig
from verl_lite.devices.memory import GIB
from verl_lite.models.sizes import ModelSizes
from verl_lite.preflight import run_preflight
from verl_lite.run.manifest import Manifest

BUDGET, RECOMPUTE = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{MODEL}.enable_gradient_checkpointing"
GATHERED, LOG_PROB_BUDGET = f"{ACTOR}.fsdp_config.keep_gathered", f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
ROWS, SHARE = f"{ROLLOUT}.max_num_seqs", f"{ROLLOUT}.gpu_memory_utilization"
H100 = 79


@pytest.fixture
def machine(monkeypatch):
    def set_up(gpus, gib, host_gib=1024, has_vllm=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB))
        monkeypatch.setattr("verl_lite.preflight.machine.usable_memory", lambda: host_gib * GIB)
        monkeypatch.setattr("verl_lite.preflight.machine.SHARED_MEMORY_MIB_A_WORKER", 0)
        for module in ("settle", "memory.refusal"):
            monkeypatch.setattr(f"verl_lite.preflight.{module}.find_spec", lambda _: has_vllm or None)

    return set_up


@pytest.fixture
def on_gpus(tiny, tmp_path, machine):
    def preflight(size, gpus, gib, *more, **hardware):
        machine(gpus, gib, **hardware)
        settings = [f"{MODEL}.path={save_shape(tmp_path / size, size)}", "trainer.device=cuda"]
        settings += ["data.train_batch_size=256", "data.max_response_length=1016"]
        return run_preflight(load_config(tiny.overrides(tmp_path, *settings, *more)))

    return preflight


@pytest.mark.parametrize(
    ("size", "gpus", "gib", "recomputes", "gathered"),
    [
        ("0.5B", 1, 80, False, True),
        ("0.5B", 1, 20, True, True),
        ("7B", 8, 60, True, False),
        ("7B", 8, 180, False, True),
    ],
)
def test_the_choice_fits_and_the_banner_says_it(on_gpus, size, gpus, gib, recomputes, gathered):
    passed = on_gpus(size, gpus, gib)
    chosen = passed.context.chosen
    assert (chosen[RECOMPUTE], chosen[GATHERED]) == (recomputes, gathered)
    assert 4096 <= passed.context.config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu == chosen[LOG_PROB_BUDGET]
    assert gib / 2 < passed.memory_gib <= 0.85 * gib
    assert f"  {BUDGET}={chosen[BUDGET]}\n" in passed.describe()


def test_what_the_user_set_stays_even_at_its_default(on_gpus):
    passed = on_gpus("0.5B", 1, 40, f"{BUDGET}=16384", f"{ROWS}=256", f"{SHARE}=0.5")
    assert passed.context.chosen == {RECOMPUTE: True, GATHERED: True}
    assert passed.context.config.actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu == 16384
    assert on_gpus("0.5B", 1, 80, f"{RECOMPUTE}=true").context.chosen[BUDGET] == 32768
    assert BUDGET not in on_gpus("0.5B", 1, 80, f"{ACTOR}.ppo_micro_batch_size_per_gpu=4").context.chosen


def test_a_chosen_budget_holds_the_longest_sequence(on_gpus):
    assert on_gpus("7B", 8, 50, "data.max_response_length=15000").context.chosen[BUDGET] == 15008


@pytest.mark.parametrize(
    ("size", "gpus", "settings", "rows", "share"),
    [
        ("0.5B", 1, [f"{ROLLOUT}.n=2"], 512, 0.83),
        ("0.5B", 1, [f"{ROLLOUT}.n=16"], 2048, 0.83),
        ("0.5B", 1, [f"{ROLLOUT}.n=16", f"{ROLLOUT}.top_p=0.9"], 512, 0.83),
        ("0.5B", 8, [], 256, 0.85),
        ("7B", 8, [f"{ROLLOUT}.n=64"], 2048, 0.76),
        ("7B", 8, [f"{ROLLOUT}.n=64", "data.max_response_length=8184"], 384, 0.76),
    ],
)
def test_the_rollout_gets_the_rows_that_it_can_use_and_the_room_that_training_leaves(
    size, gpus, settings, rows, share, on_gpus
):
    chosen = on_gpus(size, gpus, H100, *settings).context.chosen
    assert (chosen[ROWS], chosen[SHARE]) == (rows, share)


@pytest.mark.parametrize(
    ("settings", "share"),
    [([], 0.85), ([f"{SHARE}=0.5"], 0.5), ([f"{SHARE}=0.5", f"{ROLLOUT}.standalone_gpu_memory_utilization=0.9"], 0.9)],
)
def test_a_gpu_that_only_generates_is_used_whole_also_from_the_saved_config(settings, share, on_gpus, tmp_path):
    config = on_gpus("0.5B", 8, H100, *ahead("separate_async", 1, 4), *settings).context.config
    (tmp_path / "saved.yaml").write_text(config_to_yaml(config))
    for one in (config, load_config([], f"{tmp_path}/saved.yaml")):
        assert one.actor_rollout_ref.rollout.standalone().gpu_memory_utilization == share


def test_a_resume_keeps_the_choice_for_as_long_as_it_fits(on_gpus, tmp_path):
    earlier, checkpoint = on_gpus("0.5B", 1, 40).context.chosen, tmp_path / "global_step_1"
    checkpoint.mkdir()
    Manifest({"chosen": earlier}, {}, "", {}).write(checkpoint)
    anew = on_gpus("0.5B", 1, 80, "trainer.resume_mode=disable").context.chosen
    assert on_gpus("0.5B", 1, 80).context.chosen[BUDGET] == earlier[BUDGET] != anew[BUDGET]
    assert on_gpus("0.5B", 1, 24).memory_gib <= 0.85 * 24


@pytest.mark.parametrize(
    ("size", "gpus", "settings", "hardware", "cause", "cure"),
    [
        ("7B", 1, [], {}, "the actor's update needs", "optimizer_offload=true"),
        ("7B", 1, [f"{ACTOR}.use_kl_loss=true"], {"has_vllm": True}, "needs", "ref.fsdp_config.param_offload=true"),
        ("32B", 8, ["algorithm.adv_estimator=gae"], {"has_vllm": True}, "needs", "trainer.nnodes="),
        ("7B", 8, [f"{ACTOR}.ppo_micro_batch_size_per_gpu=128"], {}, "update needs", "use_dynamic_bsz=true"),
        ("7B", 2, [f"{SHARE}=0.6", f"{ACTOR}.fsdp_config.keep_gathered=true"], {"has_vllm": True}, "needs", SHARE),
        ("7B", 8, [f"{SHARE}=0.2"], {}, "no room for a KV cache", f"{SHARE}=0.76"),
        ("30B-A3B", 8, ["trainer.nnodes=2", "trainer.n_gpus_per_node=8"], {}, "vLLM can spread it", "offload"),
    ],
)
def test_what_cannot_fit_is_refused_with_keys_that_make_it_fit(
    size, gpus, settings, hardware, cause, cure, on_gpus, caplog
):
    settings = [f"trainer.n_gpus_per_node={gpus}", *settings]
    with pytest.raises(ClusterError, match=f"(?s)does not fit.*{cause}") as refused:
        on_gpus(size, gpus, H100, *settings, **hardware)
    assert cure in str(refused.value)
    for fix in re.findall(r"(?m)^ +(?:use|or)  (.*)", str(refused.value)):
        assert on_gpus(size, gpus, H100, *settings, *shlex.split(fix), **hardware).memory_gib < H100
    assert "may not fit" not in caplog.text


def test_a_user_who_knows_better_is_only_warned(on_gpus, caplog):
    assert on_gpus("7B", 1, H100, "trainer.check_memory=false").memory_gib > H100
    assert "may not fit" in caplog.text and "optimizer_offload=true" in caplog.text


def test_a_7b_model_trains_on_one_card_only_with_enough_host_memory(on_gpus, monkeypatch):
    policy = f"{ACTOR}.fsdp_config.offload_policy=true"
    assert on_gpus("7B", 1, H100, policy, host_gib=192).memory_gib < 0.85 * H100
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "49152")
    with pytest.raises(ClusterError, match=r"Offload needs 1\d\d.\d GiB of host memory .* has 48.0 GiB"):
        on_gpus("7B", 1, H100, policy, host_gib=192)


def test_experts_are_spread_where_that_sends_less_unless_the_user_has_chosen(on_gpus, monkeypatch):
    monkeypatch.setattr("verl_lite.controller.cluster.joins_a_cluster", lambda: True)
    key = f"{ACTOR}.expert_parallel_size"
    settings = [
        "trainer.nnodes=2",
        "trainer.n_gpus_per_node=8",
        f"{ROLLOUT}.name=vllm",
        f"{ROLLOUT}.tensor_model_parallel_size=4",
    ]

    def size_with(*more):
        config = on_gpus("30B-A3B", 8, H100, *settings, *more, has_vllm=True).context.config
        return config.actor_rollout_ref.actor.expert_parallel_size

    assert size_with(f"{BUDGET}=8192") == 8
    assert size_with(f"{BUDGET}=8192", f"{key}=1") == 1
    assert size_with(f"{BUDGET}=32768") == 1  # So many tokens weigh more than the experts.


def gpu_recipes():
    """Each recipe's preset, and the count and size of the GPUs that its row in the table names."""
    rows = re.findall(
        r"(?m)^\| `(\w+)\.sh` .*?\| (?:\d x )?(\d) GPUs? of (\d+) GB", (ROOT / "recipes/README.md").read_text()
    )
    assert len(rows) == 9
    return [(name, int(gpus), int(gigabytes)) for name, gpus, gigabytes in rows]


@pytest.mark.parametrize(("preset", "gpus", "gigabytes"), gpu_recipes())
def test_each_gpu_recipe_fits_the_hardware_that_it_names(
    preset, gpus, gigabytes, machine, tiny, tmp_path, caplog, monkeypatch
):
    """Cards report up to 7% less than their name says."""
    monkeypatch.setattr("verl_lite.controller.cluster.joins_a_cluster", lambda: True)
    size = re.search(r"[\d.]+B(-A3B)?", load_config([], preset).actor_rollout_ref.model.path)[0]
    settings = [f"{MODEL}.path={save_shape(tmp_path / size, size)}", f"trainer.default_local_dir={tmp_path}/run"]
    settings += [f"data.{split}_files=[{','.join([f'{tiny.folder}/train.jsonl'] * 4)}]" for split in ("train", "val")]
    settings += [f"reward.custom_reward_function.path={tiny.folder}/rewards.py", "trainer.device=cuda"]
    settings += [f"{ROLLOUT}.multi_turn.function_tool_path=null"]
    for has_vllm in {True, load_config([], preset).actor_rollout_ref.rollout.name == "vllm"}:
        machine(gpus, 0.93 * gigabytes, host_gib=48 * gpus, has_vllm=has_vllm)
        assert run_preflight(load_config(settings, preset)).memory_gib < 0.85 * gigabytes
    assert "may not fit" not in caplog.text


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
        return kept / pack.input_ids.numel(), engine.head.model

    batch = requests()
    batch = batch.with_columns(response_ids=batch["prompt_ids"])
    (one, _), (two, model) = kept_bytes(1), kept_bytes(2)
    assert 0.5 < (two - one) / ModelSizes.of(model).kept_bytes(2) <= 1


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


def test_the_rollouts_keys_count_only_where_its_engine_reads_them(on_gpus):
    usual = on_gpus("1.5B", 1, 45).memory_gib
    assert on_gpus("1.5B", 1, 45, f"{ROLLOUT}.max_model_len=131072").memory_gib == usual
    assert on_gpus("1.5B", 1, 45, f"{ROLLOUT}.free_cache_engine=false", f"{ROLLOUT}.kv_cache_gb=1").memory_gib < 40
    with pytest.raises(ClusterError, match="for one sequence, which is more than kv_cache_gb"):
        on_gpus("1.5B", 8, H100, f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.kv_cache_gb=0.01", has_vllm=True)


def test_a_judge_counts_once_on_one_gpu_and_needs_room_for_its_cache(on_gpus, tmp_path):
    folder = save_shape(tmp_path / "judge", "7B")
    (folder / "chat_template.jinja").write_text("{% for one in messages %}{{ one.content }}{{ eos_token }}{% endfor %}")
    judged = [f"reward.reward_model={{enable: true, generative: true, model_path: {folder}}}", "reward.num_workers=1"]
    judged.append(f"reward.custom_reward_function.path={ROOT}/tests/reward/judged.py")
    assert on_gpus("0.5B", 1, 32, *judged).memory_gib < 30
    with pytest.raises(ClusterError, match=r"(?s)judge has no room.*rollout.gpu_memory_utilization=0.85"):
        on_gpus("0.5B", 4, 24, *judged, "reward.reward_model.rollout.gpu_memory_utilization=0.5")
