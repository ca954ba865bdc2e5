import json
import runpy
from pathlib import Path

import pytest

from verl_lite.config import verl_names
from verl_lite.config.keys import FIELDS, SECTIONS, in_schema
from verl_lite.config.loading import load_config
from verl_lite.errors import ConfigError

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT.parent / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="verl's launches are not in ../shared/reference")
ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (f"{ACTOR}.grad_clip=0.5", f"{ACTOR}.optim.clip_grad=0.5"),
        ("+custom_reward_function.path=r.py", "reward.custom_reward_function.path=r.py"),
        ("custom_reward_function={reward_kwargs: {a: 1}}", "reward.custom_reward_function.reward_kwargs.a=1"),
        ("reward_model.model.path=m", "reward.reward_model.model_path=m"),
        ("reward_model.model.fsdp_config.param_offload=true", "reward.reward_model.fsdp.param_offload=true"),
        ("reward_model.overlong_buffer.len=5", "reward.reward_kwargs.overlong_buffer_cfg.len=5"),
        ("critic.model.fsdp_config.ulysses_sequence_parallel_size=2", "critic.ulysses_sequence_parallel_size=2"),
        (f"+{ROLLOUT}.n_val=8", f"{ROLLOUT}.val_kwargs.n=8"),
        (f"{ROLLOUT}.val_temperature=0.6", f"{ROLLOUT}.val_kwargs.temperature=0.6"),
        ("trainer.logger=[console,tracking]", "trainer.logger=[console,wandb]"),
    ],
)
def test_an_old_name_sets_the_current_key(old, new, caplog):
    assert load_config([old]) == load_config([new]) != load_config()
    assert not caplog.records


def test_two_names_must_agree():
    assert load_config([f"{ACTOR}.grad_clip=2", f"{ACTOR}.optim.clip_grad=2.0"]) == load_config(
        [f"{ACTOR}.grad_clip=2"]
    )
    with pytest.raises(ConfigError, match=r"grad_clip=2 and .*clip_grad=3 are names of one setting"):
        load_config([f"{ACTOR}.grad_clip=2", f"{ACTOR}.optim.clip_grad=3"])


def test_old_names_inside_interpolations():
    config = load_config(
        [
            "critic.optim.clip_grad=7",
            f"{ACTOR}.grad_clip=${{critic.grad_clip}}",
            f"{REF}.strategy=${{{ACTOR}.strategy}}",
            "trainer.experiment_name=${oc.select:custom_reward_function.name,x}",
        ]
    )
    assert (config.actor_rollout_ref.actor.optim.clip_grad, config.trainer.experiment_name) == (7, "compute_score")


def test_a_file_in_the_style_of_verls_own(tmp_path):
    (tmp_path / "verl.yaml").write_text("""
        data: {max_prompt_length: 64, image_key: images, custom_cls: {path: null}}
        reward: {custom_reward_function: {path: new.py}}
        custom_reward_function: {path: null, name: null}
        actor_rollout_ref:
          rollout:
            _target_: verl.workers.config.RolloutConfig
            name: ???
            prompt_length: ${oc.select:data.max_prompt_length,512}
            multi_turn: {enable: false, format: hermes}
            engine_kwargs: {vllm: {}, sglang: {}}
        critic:
          cliprange_value: 0.25
          grad_clip: ${.cliprange_value}
          optim: {warmup_style: cosine}
          checkpoint: {save_contents: [model, optimizer, extra], load_contents: '${.save_contents}'}
    """)
    overrides = [f"{ROLLOUT}.name=hf", "data.max_prompt_length=99", "critic.optim.lr_scheduler_type=constant"]
    config = load_config(overrides, "verl", tmp_path)
    assert (config.data.max_prompt_length, config.reward.custom_reward_function.path) == (99, "new.py")
    assert (config.critic.optim.clip_grad, config.critic.optim.lr_scheduler_type) == (0.25, "constant")


def test_one_notice_lists_the_keys_without_effect(caplog):
    keys = ["data.val_batch_size", "critic.model.fsdp_config.grad_offload", "global_profiler.tool"]
    keys.append("actor_rollout_ref.model.override_config.attn_implementation")
    assert load_config([f"{key}=1" for key in keys]) == load_config()
    (notice,) = caplog.messages
    assert all(key in notice for key in keys)


@pytest.mark.parametrize(
    ("key", "harmless", "harmful", "feature"),
    [
        (f"{ACTOR}.strategy", "fsdp2", "megatron", "Megatron"),
        (f"{ACTOR}.megatron.tensor_model_parallel_size", "null", "2", "Megatron"),
        (f"{ROLLOUT}.name", "vllm", "sglang", "SGLang"),
        (f"{ROLLOUT}.agent.default_agent_loop", "tool_agent", "mine", "agent loop"),
        (f"{ROLLOUT}.dtype", "bfloat16", "float16", "trainer.precision"),
        ("data.video_key", "null", "videos", "video"),
        ("critic.optim.optimizer", "AdamW", "SGD", "AdamW"),
        ("critic.enable", "true", "false", "adv_estimator"),
        ("data.tokenizer", "${actor_rollout_ref.model.path}", "other", "tokenizer"),
        (f"{ACTOR}.checkpoint.load_contents", "[model,optimizer,extra]", "[model]", "part of a checkpoint"),
        ("algorithm.rollout_correction.score_centering", "false", "true", "Score centering"),
        ("reward_model.sandbox_fusion.url", "null", "somewhere", "Sandbox Fusion"),
    ],
)
def test_an_unsupported_feature_is_named_unless_it_is_off(key, harmless, harmful, feature):
    load_config([f"{key}={harmless}"])
    with pytest.raises(ConfigError, match=f"{key}: .*{feature}"):
        load_config([f"{key}={harmful}"])


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        (["algorithm.kl_ctrl.kl_coef=0.001"], "no KL term is on"),
        (["algorithm.kl_ctrl.kl_coef=0"], None),
        (["algorithm.kl_ctrl.kl_coef=0.1", "algorithm.use_kl_in_reward=true"], None),
        (["trainer.resume_from_path=somewhere"], "resume_mode=resume_path"),
    ],
)
def test_notices_about_a_key_that_is_not_switched_on(overrides, told, caplog):
    load_config(overrides)
    assert told in caplog.text if told else not caplog.records


def test_the_tables_never_hide_a_key_of_the_schema():
    for key in FIELDS:
        assert (verl_names.current_name(key), verl_names.treatment_of(key)) == (key, None)
    for new in verl_names.NEW_NAMES.values():
        assert in_schema(new) or new in SECTIONS or verl_names.treatment_of(new)


@needs_reference
def test_every_key_that_verl_ever_had_is_classified():
    rows = [line.split("\t") for line in (REFERENCE / "verl_keys.tsv").read_text().splitlines()[1:]]
    keys = [verl_names.current_name(key) for key, _, versions, *_ in rows if versions != "none"]
    assert len(keys) > 250
    assert [key for key in keys if not in_schema(key) and not verl_names.treatment_of(key)] == []


@needs_reference
def test_verls_example_launches():
    launches = [json.loads(line) for line in (REFERENCE / "verl_launches.jsonl").read_text().splitlines()]
    assert len(launches) == 192
    loaded = []
    for launch in launches:
        try:
            load_config(launch["overrides"])
        except ConfigError as error:
            assert "image" not in str(error), launch["source"]
            assert launch["expect"] != "accept", f"{launch['source']}: {error}"
            assert launch["expect"] != "refuse" or "16 % 32" in str(error)
        else:
            assert launch["expect"] != "refuse", launch["source"]
            assert not {"sglang", "trtllm"} & set(launch["needs"])
            loaded.append(launch)
    assert len(loaded) >= 132
    assert sum("multimodal" in launch["needs"] for launch in loaded) >= 30


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run `python docs/generate.py`"


@pytest.mark.parametrize(
    "override",
    [
        *(f"data.{kind}_key=false" for kind in ("image", "video", "audio")),
        "reward.reward_model.rollout={prompt_length: null, response_length: 0}",
        "actor_rollout_ref.actor.freeze_vision_tower=null",
        "actor_rollout_ref.ref.fsdp_config.offload_policy=null",
    ],
)
def test_an_empty_value_means_the_default(override):
    assert load_config([override]).model_dump() == load_config().model_dump()
