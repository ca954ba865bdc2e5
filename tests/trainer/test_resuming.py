"""What a resumed run keeps of its start: its date and its defaults, also from a released version."""

import json
import logging
import shutil
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests import plain
from tests.agents.chat import MULTI_TURN, TEMPLATE, WORDS, chat_overrides, verl_tool
from tests.runs import ACTOR, MODEL, VARIED, Run, relative_gap
from tests.trainer.test_checkpoints import FIXTURE, steps
from verl_lite import CheckpointError, RewardError, load_config
from verl_lite.cli.main import main
from verl_lite.errors import RefusedError
from verl_lite.preflight import run_preflight

FORMAT_2 = Path(__file__).with_name("format_2")
ONE_STEP = (*VARIED, steps(1), "trainer.save_freq=1", "reward.num_workers=0")


def manifest_of(run, step):
    return json.loads((run.folder / f"global_step_{step}" / "manifest.json").read_text())


def edit_state(run, step, *removed):
    manifest = manifest_of(run, step)
    for name in removed:
        manifest["state"].pop(name, None)
    (run.folder / f"global_step_{step}" / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def time_zone():
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name: (patch.setenv("TZ", name), time.tzset())
    time.tzset()


def test_a_run_with_tools_resumes_on_another_day(train, tiny, tmp_path, time_zone):
    settings = [*chat_overrides(tmp_path), *verl_tool(tmp_path), *ONE_STEP, f"{MULTI_TURN}.num_workers=1"]
    weekday = f"{{{{ {WORDS[-7:]}[strftime_now('%w') | int] }}}} "
    (tmp_path / "model" / "chat_template.jinja").write_text(weekday + TEMPLATE)
    # These two zones are 26 hours apart, so their dates always differ.
    for step, zone in ((1, "WEST+12"), (2, "EAST-14")):
        time_zone(zone)
        run = train(*settings, steps(step), folder=tmp_path / "run")
    assert run.responses(1)[0]["prompt_ids"] == run.responses(2)[0]["prompt_ids"]
    fresh = run_preflight(load_config(tiny.overrides(tmp_path / "other", *settings)))
    assert fresh.context.inputs.train[0].ids.tolist() != run.responses(1)[0]["prompt_ids"]


def test_a_format_2_run_resumes_with_its_pending_prompts_its_date_and_its_defaults(train, tmp_path):
    """Version 0.1.0 wrote the fixture, generating ahead, and expected.json is its third step. Never write it again."""
    run = Run(shutil.copytree(FORMAT_2 / "run", tmp_path / "run"))
    own = [f"{MODEL}.path={FIXTURE}/model", f"data.train_files={FIXTURE}/train.jsonl", "data.val_files=null"]
    own += [f"{MODEL}.tokenizer_path={FORMAT_2}/run/global_step_2/actor/huggingface"]
    train(*VARIED, *own, steps(3), "trainer.save_freq=2", folder=run.folder)
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    for name, value in json.loads((FORMAT_2 / "expected.json").read_text()).items():
        assert run.metrics[-1][name] == pytest.approx(value, rel=1e-3)
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert config["data"]["template_date"] == "2026-12-29"
    assert config["actor_rollout_ref"]["rollout"]["multi_turn"]["max_tool_response_length"] == 256
    manifest = manifest_of(run, 3)
    assert (manifest["format_version"], manifest["state"]["version"]) == (2, version("verl-lite"))
    assert main(["export", f"{FORMAT_2}/run", "--out", f"{tmp_path}/out"]) == 0
    assert relative_gap(dict(plain.load(tmp_path / "out").named_parameters()), Run(FORMAT_2 / "run").weights(2)) == 0


def test_a_run_keeps_the_defaults_with_which_it_started(train, tiny, tmp_path, monkeypatch, caplog):
    from verl_lite.config.changed_defaults import EARLIER_DEFAULTS

    def gamma(run, *more):
        return run_preflight(load_config(tiny.overrides(run.folder, *more))).context.config.algorithm.gamma

    caplog.set_level(logging.INFO, "verl_lite")
    older = train(*ONE_STEP)
    monkeypatch.setitem(EARLIER_DEFAULTS, "algorithm.gamma", 0.5)
    assert gamma(older) == 0.5 and "algorithm.gamma=0.5 (now 1.0)" in caplog.text
    assert gamma(older, "algorithm.gamma=1") == gamma(older, "trainer.resume_mode=disable") == 1
    assert gamma(train(*ONE_STEP, steps(2), folder=older.folder)) == 0.5
    assert gamma(train(*ONE_STEP, "algorithm.gamma=0.5")) == 1


def test_an_older_checkpoint_resumes_on_histories_that_are_now_read_otherwise(train, tmp_path, caplog):
    def save_rows(last_word):
        turn = {"role": "assistant", "content": "a", "tool_calls": [{"name": "look", "arguments": "{}"}]}
        row = {"prompt": [turn, {"role": "user", "content": last_word}]}
        (tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * 8)

    settings = [*ONE_STEP, f"data.train_files={tmp_path}/rows.jsonl", "data.use_chat_template=false"]
    save_rows("b")
    run = train(*settings)
    save_rows("c")
    with pytest.raises(CheckpointError, match="dataset"):
        train(*settings, steps(2), folder=run.folder)
    edit_state(run, 1, "version")
    assert train(*settings, steps(2), folder=run.folder).metrics[-1]["step"] == 2 and "misread" in caplog.text


def test_a_missing_input_is_an_error_after_a_resume_too(train):
    gdpo = ["algorithm={adv_estimator: gdpo, gdpo_reward_keys: [words]}"]
    in_parts = "reward.custom_reward_function.name=in_parts"
    run = train(*ONE_STEP, *gdpo, in_parts)
    loss = [f"{MODEL}.external_lib=tests.trainer.own_algorithms", f"{ACTOR}.policy_loss.loss_mode=weighted"]
    changes = {
        "wrods": [in_parts, "algorithm.gdpo_reward_keys=[wrods]"],
        "words": [],
        "level": [in_parts, *loss, f"{ACTOR}.policy_loss.loss_kwargs.beta=0"],
    }
    for name, change in changes.items():
        with pytest.raises(RewardError, match=f"reads '{name}'"):
            train(*ONE_STEP, *gdpo, *change, steps(2), folder=run.folder)


def test_an_earlier_checkpoint_may_be_the_reference_of_a_resume_that_keeps_it(train):
    settings = [
        *ONE_STEP,
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
    ]
    run = train(*settings)
    settings += [steps(2), f"actor_rollout_ref.ref.model.path={run.folder}/global_step_1/actor/huggingface"]
    with pytest.raises(RefusedError, match="would set aside or delete"):
        train(*settings, "trainer.max_actor_ckpt_to_keep=1", folder=run.folder)
    assert train(*settings, folder=run.folder).metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-7)
