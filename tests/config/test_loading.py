import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_lite.config.keys import FIELDS, followed_key, value_of
from verl_lite.config.loading import config_to_yaml, load_config
from verl_lite.config.schema import Config
from verl_lite.errors import ConfigError
from verl_lite.resources import shipped_folder

ACTOR = "actor_rollout_ref.actor"


def refusal(*overrides, **where):
    with pytest.raises(ConfigError) as error:
        load_config(overrides, **where)
    return str(error.value)


def test_defaults_are_the_schemas():
    assert load_config() == Config().with_values({"trainer.default_local_dir": "checkpoints/verl_examples/gsm8k"})


@pytest.mark.parametrize("preset", sorted(file.name for file in shipped_folder("configs").glob("*.yaml")))
def test_every_preset_loads_and_can_be_built_on(preset, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"defaults: [{preset.removesuffix('.yaml')}, _self_]\ntrainer: {{seed: 77}}")
    assert load_config([], "mine", tmp_path) == load_config(["trainer.seed=77"], preset)


def test_prefixes_are_optional_and_the_last_override_wins():
    assert load_config(["trainer.seed=2", "+trainer.seed=3", "++trainer.seed=4"]).trainer.seed == 4


def test_a_tilde_resets_a_key_or_a_section(tmp_path):
    (tmp_path / "mine.yaml").write_text("trainer: {seed: 5}\ncritic: {optim: {lr: 0.5}, cliprange_value: 0.1}")
    config = load_config(["~trainer.seed", "~critic.optim"], "mine.yaml", tmp_path)
    assert (config.trainer.seed, config.critic.optim.lr, config.critic.cliprange_value) == (1, 1e-5, 0.1)


def test_dicts_merge_and_lists_replace():
    kwargs = "reward.custom_reward_function.reward_kwargs"
    config = load_config(
        [
            *(f"{kwargs}={{a: 1, b: {{c: 2}}, gone: 0}}", f"+{kwargs}.b.d=[3,x]", f"~{kwargs}.gone"),
            *(
                "critic.optim.lr=0.5",
                "critic.optim={betas: [0.5, 0.6]}",
                "data.train_files=[a,b]",
                "data.train_files=c",
            ),
        ]
    )
    assert config.reward.custom_reward_function.reward_kwargs == {"a": 1, "b": {"c": 2, "d": [3, "x"]}}
    assert (config.critic.optim.lr, config.critic.optim.betas, config.data.train_files) == (0.5, (0.5, 0.6), ["c"])
    assert load_config().reward.custom_reward_function.reward_kwargs == {}


def test_keys_follow_through_a_chain_unless_set():
    config = load_config([f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.clip_ratio=0.3", f"{ACTOR}.clip_ratio_high=0.4"])
    actor = config.actor_rollout_ref.actor
    assert (actor.clip_ratio_low, actor.clip_ratio_high, config.reward.reward_model.use_dynamic_bsz) == (0.3, 0.4, True)


def test_a_follower_has_its_leaders_default():
    for key, field in FIELDS.items():
        assert followed_key(key) is None or value_of(Config(), followed_key(key)) == field.default, key


def test_interpolation(monkeypatch):
    monkeypatch.setenv("RUN_NAME", "blue")
    config = load_config(
        [
            "trainer.experiment_name=${oc.env:RUN_NAME}_${.seed}",
            "data.train_files=['${configs_dir:}/x.jsonl']",
            "trainer.rollout_data_dir=${now:%Y}",
        ]
    )
    assert config.trainer.default_local_dir == "checkpoints/verl_examples/blue_1"
    assert config.data.train_files == [f"{shipped_folder('configs')}/x.jsonl"]
    assert config.trainer.rollout_data_dir.isdigit()


def test_a_verl_style_file_with_a_search_path_and_a_group(tmp_path):
    folder = tmp_path / "it's my configs"
    (folder / "size").mkdir(parents=True)
    (folder / "size/small.yaml").write_text("# @package _global_\ndata: {max_prompt_length: 8}")
    (folder / "size/large.yaml").write_text("# @package _global_\ndata: {max_prompt_length: 800}")
    (tmp_path / "base.yaml").write_text("trainer: {seed: 9}")
    (folder / "mine.yaml").write_text(
        f"hydra: {{searchpath: ['file://verl/trainer/config', 'pkg://verl.trainer.config', 'file://{tmp_path}']}}\n"
        "defaults: [ppo_trainer, base, {size: small}, _self_]\n"
    )
    assert load_config([], str(folder / "mine.yaml")).data.max_prompt_length == 8
    config = load_config(["size=large"], "mine", folder)
    assert (config.data.max_prompt_length, config.trainer.seed) == (800, 9)


@pytest.mark.parametrize(
    "text", ["${a}", r"\${a}", r"a\\${b} c\d \\", "${", "{{ x }}\n$${y}\n", "1e-6", "no", "007", "null", "é\t\x85"]
)
def test_the_saved_config_loads_again(text, tmp_path, caplog):
    config = load_config([f"{ACTOR}.clip_ratio=0.3", "data.val_files=null"]).with_values(
        {
            "actor_rollout_ref.model.custom_chat_template": text,
            "actor_rollout_ref.model.override_config": {"id2label": {0: text}, "empty": {}, "nothing": None},
            "reward.custom_reward_function.reward_kwargs": {"a.b": [text], "_target_": 1},
        }
    )
    (tmp_path / "config.yaml").write_text(config_to_yaml(config), encoding="utf-8")
    assert load_config([], "config", tmp_path) == config
    assert not caplog.records


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("trainer.sed=1", "Did you mean trainer.seed?"),
        (f"+{ACTOR}.lr=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("rollout_data_dir=x", "Did you mean trainer.rollout_data_dir?"),
        ("rollout.n=4", "Did you mean actor_rollout_ref.rollout.n?"),
        ("data.n_samples=4", "Did you mean actor_rollout_ref.rollout.n?"),
        ("algorithm.grpo_use_std=false", "Did you mean algorithm.norm_adv_by_std_in_grpo?"),
        (f"{ACTOR}.optim.rl=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("trainr.save_frq=1", "Did you mean trainer.save_freq?"),
        ("data.train_file=a", "Did you mean data.train_files?"),
        ("trainer.colour=red", "unknown key. See docs/config.md."),
        ("actor_rollout_ref.rollout.multi_turn.mood=1", "unknown key. See docs/config.md."),
        ("~trainer.sed", "unknown key"),
        ("trainer.seed.x=1", "unknown key"),
        ("trainer=3", "is a section"),
        ("trainer.seed", "key=value"),
        ("", "key=value"),
        ("trainer.seed=[1", "key=value"),
        ("trainer.seed=1,2", "sweeps"),
        ("trainer.seed=range(1,3)", "sweeps"),
        ("trainer.seed=nope(1)", "cannot be read"),
        ("trainer.seed=abc", "valid integer"),
        ("trainer.seed={a: 1}", "valid integer"),
        ("actor_rollout_ref.model.override_config={null: 1}", "key type"),
        ("trainer.seed=???", "needs a value"),
        ("trainer.seed=${nowhere}", "nowhere"),
        ("trainer.seed=${trainer.seed}", "cannot fill in"),
        ("trainer.seed=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("trainer.project_name='${a'", "bad interpolation"),
        ("trainer.logger=[console,paper]", "paper is not valid"),
        ("critic.optim.lr=nan", "finite"),
        (f"{ACTOR}.clip_ratio=-1", "greater than or equal to 0"),
    ],
)
def test_a_bad_override_is_one_problem(override, told):
    message = refusal(override)
    assert told in message
    assert "has 1 problem" in message


@pytest.mark.parametrize(
    "content", [b"a: [", b"- 1", b"3", b"\xff\xfe\x00", b"defaults: [absent]", b"defaults: 3", b"data: {seed: '${'}"]
)
def test_a_bad_file_is_named(content, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(content)
    assert "bad.yaml" in refusal(config_name="bad", config_path=tmp_path)


def test_a_missing_file_or_folder_is_named(tmp_path):
    assert "absent.yaml" in refusal(config_name="absent")
    assert "not a folder" in refusal(config_path=tmp_path / "absent")
    assert "Megatron" in refusal(config_name="ppo_megatron_trainer")


def test_all_kinds_of_problem_come_at_once():
    message = refusal(
        "a b", "trainer.sed=1", "algorithm.lam=2", "critic.strategy=megatron", "data.train_batch_size=100"
    )
    for told in [
        "a b: cannot be read",
        "trainer.sed",
        "algorithm.lam",
        "Megatron",
        "larger than data.train_batch_size",
    ]:
        assert told in message


def test_rules_are_silent_about_a_value_that_was_not_understood():
    assert "has 1 problem" in refusal("data.train_batch_size=many", f"{ACTOR}.ppo_mini_batch_size=3")
    assert "has 1 problem" in refusal("data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=0")


PIECES = [*"[]{}:,.'\\~ ", "${", "${trainer}", "${data.seed}", "null", "1", "-1", "9" * 400, "a", "???", "1.5", "true"]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([*FIELDS, "critic", "reward_model", "critic.enable"]), st.lists(st.sampled_from(PIECES), max_size=3)
)
def test_any_override_loads_or_is_a_config_error(key, pieces):
    try:
        assert isinstance(load_config([f"{key}={''.join(pieces)}"]), Config)
    except ConfigError as error:
        assert key.rpartition(".")[2] in str(error) or "use " in str(error)


def test_loading_imports_nothing_heavy():
    script = (
        "import sys; from verl_lite.config.loading import load_config; load_config();"
        "assert not {'torch', 'ray', 'numpy', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=shipped_folder("configs").parent)
