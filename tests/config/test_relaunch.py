"""Launching the config.yaml of a run folder that was copied or moved."""

import shutil

import pytest

from verl_lite.config.loading import config_to_yaml, load_config


@pytest.fixture(params=["this release", "the first release"])
def original(tmp_path, request):
    run = tmp_path / "original"
    (run / "global_step_2").mkdir(parents=True)
    (run / "reward.py").touch()
    paths = {
        "trainer.default_local_dir": run,
        "trainer.rollout_data_dir": run / "dumps/train",
        "trainer.validation_data_dir": tmp_path / "original_validation",
        "reward.custom_reward_function.path": run / "reward.py",
    }
    text = config_to_yaml(load_config([f"{key}={path}" for key, path in paths.items()]))
    (run / "config.yaml").write_text(text if request.param == "this release" else text.partition("\n")[2])
    return run


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_the_run_goes_on_in_the_folder_that_holds_the_file(original, tmp_path, transfer, monkeypatch, caplog):
    transfer(original, copy := tmp_path / "my ${copy}")
    config = load_config([], "config", copy)
    [notice] = caplog.messages
    assert f"goes on in {copy}" in notice and "\n" not in notice
    assert (config.trainer.default_local_dir, config.trainer.rollout_data_dir) == (str(copy), f"{copy}/dumps/train")
    assert config.trainer.validation_data_dir == f"{tmp_path}/original_validation"
    assert config.reward.custom_reward_function.path == f"{copy}/reward.py"
    assert load_config([], str(copy / "config.yaml")) == config
    monkeypatch.chdir(copy)
    assert load_config([], "config") == load_config([], "config", ".") == config


def test_overrides_win_and_the_dumps_follow_the_run(original, tmp_path):
    shutil.copytree(original, copy := tmp_path / "copy")
    trainer = load_config([f"trainer.default_local_dir={tmp_path}/new"], "config", copy).trainer
    assert (trainer.default_local_dir, trainer.rollout_data_dir) == (f"{tmp_path}/new", f"{tmp_path}/new/dumps/train")
    assert load_config([f"trainer.default_local_dir={original}"], "config", copy) == load_config([], "config", original)
    trainer = load_config(["trainer.rollout_data_dir=${trainer.default_local_dir}/x"], "config", copy).trainer
    assert trainer.rollout_data_dir == f"{copy}/x"
    assert load_config(["~trainer.rollout_data_dir"], "config", copy).trainer.rollout_data_dir is None


def test_the_original_a_link_to_it_and_the_file_alone_keep_their_meaning(original, tmp_path, caplog):
    (tmp_path / "link").symlink_to(original)
    shutil.copy(original / "config.yaml", tmp_path)
    for folder in (original, tmp_path / "link", tmp_path):
        assert load_config([], "config", folder).trainer.default_local_dir == str(original)
    assert not caplog.records


def test_other_copies_of_the_file_within_a_copied_folder_go_on_there_too(original, tmp_path):
    shutil.copytree(original, copy := tmp_path / "copy")
    shutil.copytree(original, earlier := copy / "superseded" / "1", ignore=shutil.ignore_patterns("global_step_*"))
    (earlier / "metrics.jsonl").touch()
    shutil.copytree(original, whole_run := copy / "superseded" / "2")
    assert load_config([], "config", whole_run).trainer.default_local_dir == str(whole_run)
    (copy / "longer.yaml").write_text("defaults: [config, _self_]\ntrainer: {total_epochs: 99}")
    (copy / "elsewhere.yaml").write_text("defaults: [config, _self_]\ntrainer: {default_local_dir: /new}")
    configs = [load_config([], "longer", copy), load_config([], "config", earlier), load_config([], "elsewhere", copy)]
    assert [config.trainer.default_local_dir for config in configs] == [str(copy), str(copy), "/new"]


@pytest.mark.parametrize("original", ["this release"], indirect=True)
def test_a_run_folder_that_the_user_wrote_into_the_file_is_used(original, tmp_path):
    file = original / "config.yaml"
    for text in (file.read_text().replace(str(original), "/new"), "trainer: {default_local_dir: /new}"):
        file.write_text(text)
        assert load_config([], "config", original).trainer.default_local_dir == "/new"


def test_a_run_folder_that_a_variable_names_stays_where_it_is_when_the_variable_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB", "7")
    folder = f"trainer.default_local_dir={tmp_path}/${{oc.env:JOB}}"
    config = load_config([folder, "trainer.rollout_data_dir=${trainer.default_local_dir}/dumps"])
    (tmp_path / "7" / "global_step_1").mkdir(parents=True)
    (tmp_path / "7" / "config.yaml").write_text(config_to_yaml(config))
    monkeypatch.setenv("JOB", "8")
    assert load_config([], "config", tmp_path / "7") == config
