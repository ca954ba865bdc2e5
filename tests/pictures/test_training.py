"""Whole steps on pictures, against stock transformers."""

import json
import re
import shutil

import pytest
import torch

from tests import plain
from tests.pictures.families import FAMILIES, noise, stock_gradient, stock_processor, stock_prompt
from tests.runs import ACTOR, MODEL, ROLLOUT, ahead, relative_gap
from verl_lite import DataError, ModelError, WorkerError
from verl_lite.cli.main import main
from verl_lite.models import vision

GAP = "training/rollout_log_probs_diff_max"
# With a row in each micro-batch, a rank has one with no picture while the other runs its tower.
LAYOUTS = {
    "1 worker": (1, []),
    "2 workers": (2, [f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", f"{MODEL}.enable_gradient_checkpointing=true"]),
    "Ulysses": (2, [f"{ACTOR}.ulysses_sequence_parallel_size=2"]),
}


def in_the_tower(name):
    return any(part in name for part in ("vis", "projector", "connector"))


def assert_the_stock_step(run, model, rows):
    records = [json.loads(line) for line in rows.read_text().splitlines()]
    prompts = [stock_prompt(model, record, rows.parent) for record in records]
    lines = run.responses()
    assert [line["prompt_ids"] for line in lines] == [prompts[line["number"]][0] for line in lines]
    ours = run.first_gradient()
    expected = stock_gradient(model, lines, lambda line: prompts[line["number"]][1])
    for is_tower in {in_the_tower(name) for name in ours}:  # A tower's small gradient would be lost in the whole.
        names = [name for name in ours if in_the_tower(name) == is_tower]
        assert relative_gap(*({name: side[name] for name in names} for side in (ours, expected))) < 1e-5
    assert run.metrics[0][GAP] < 1e-4
    return ours.keys(), expected.keys()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_as_stock_transformers_does(name, layout, step_on_pictures, vision_model, picture_rows):
    workers, settings = LAYOUTS[layout]
    run = step_on_pictures(name, *settings, workers=workers)
    trained, every_weight = assert_the_stock_step(run, vision_model(name), picture_rows)
    assert trained == every_weight


def test_the_padded_path_takes_pictures_too(step_on_pictures, vision_model, picture_rows, monkeypatch, caplog):
    monkeypatch.setattr("verl_lite.engine.parity.PACKABLE_LAYERS", set())
    assert_the_stock_step(step_on_pictures("Qwen3.5"), vision_model("Qwen3.5"), picture_rows)
    assert "stock forward, in padded batches" in caplog.text


def test_a_frozen_tower_is_neither_trained_nor_stored(step_on_pictures, vision_model, picture_rows):
    run = step_on_pictures("Qwen3-VL", f"{ACTOR}.freeze_vision_tower=true", workers=2)
    trained, every_weight = assert_the_stock_step(run, vision_model("Qwen3-VL"), picture_rows)
    assert set(trained) == {name for name in every_weight if not in_the_tower(name)}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_export_has_the_trained_tower_and_the_processor(frozen, lora, step_on_pictures, vision_model, tmp_path):
    settings = [f"{ACTOR}.freeze_vision_tower={frozen}", f"{MODEL}.lora_rank={4 * lora}", f"{ACTOR}.use_kl_loss=true"]
    run = step_on_pictures("SmolVLM", *settings, "trainer.total_training_steps=2")
    assert run.metrics[1][GAP] < 1e-4 < abs(run.metrics[1]["actor/kl_loss"])
    assert main(["export", str(run.folder), "--out", str(tmp_path / "out")]) == 0
    exported, base = (plain.load(folder).state_dict() for folder in (tmp_path / "out", vision_model("SmolVLM")))
    changed = {in_the_tower(name) for name in base if not torch.equal(exported[name], base[name])}
    assert changed == {False, not frozen}
    ours, theirs = (
        stock_processor(folder)(text="<image>", images=[noise(0)], return_tensors="pt")
        for folder in (tmp_path / "out", vision_model("SmolVLM"))
    )
    torch.testing.assert_close(dict(ours), dict(theirs), atol=0, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_and_an_adapter_are_evaluated(frozen, step_on_pictures, picture_rows, on_warm_workers, tmp_path):
    settings = [f"{ACTOR}.freeze_vision_tower={frozen}", f"{MODEL}.lora_rank=4", f"data.val_files={picture_rows}"]
    run = step_on_pictures("Gemma 3", *settings)
    assert main(["export", str(run.folder), "--adapter", "--out", str(tmp_path / "adapter")]) == 0
    with on_warm_workers():
        assert main(["eval", str(run.folder), str(tmp_path / "adapter"), "--out", str(tmp_path / "eval")]) == 0
    of_checkpoint, of_adapter = (
        file.read_text() for file in (tmp_path / "eval").rglob("*.jsonl") if "output" in file.read_text()
    )
    assert [json.loads(line)["output"] for line in of_checkpoint.splitlines()] == [
        json.loads(line)["output"] for line in of_adapter.splitlines()
    ]


def test_a_finished_run_goes_on_under_its_own_date(step_on_pictures, tmp_path):
    settings = ["trainer.save_freq=-1", "trainer.save_last=true"]
    step_on_pictures("SmolVLM", *settings, "data.template_date='2020-01-31'", folder=tmp_path)
    assert step_on_pictures("SmolVLM", *settings, "trainer.total_training_steps=2", folder=tmp_path).events("resume")


def test_a_picture_is_encoded_once_for_its_group_in_each_pass(step_on_pictures, monkeypatch):
    encoded = []
    encode = vision.Vision._encode
    monkeypatch.setattr(vision.Vision, "_encode", lambda *given: encoded.append(given[1].path) or encode(*given))
    for name in ("Qwen3-VL", "Qwen3.5"):
        step_on_pictures(name, f"{ROLLOUT}.n=8")
        of_rows = [path for path in encoded if path]
        assert len(of_rows) == 4 * 2 and len(set(of_rows)) == 4
        encoded.clear()


def test_a_critic_sees_the_pictures_and_a_run_resumes_only_on_the_same_ones(step_on_pictures, picture_rows, tmp_path):
    rows = shutil.copytree(picture_rows.parent, tmp_path / "rows") / picture_rows.name
    settings = ["algorithm.adv_estimator=gae", f"data.train_files={rows}", "critic.ppo_mini_batch_size=4"]
    whole = step_on_pictures("Qwen2.5-VL", *settings, "trainer.total_training_steps=2")
    assert whole.first_gradient("critic")["model.visual.patch_embed.proj.weight"].any()
    for steps in (1, 2):
        parts = step_on_pictures(
            "Qwen2.5-VL", *settings, f"trainer.total_training_steps={steps}", folder=tmp_path / "run"
        )
    torch.testing.assert_close(parts.weights(2), whole.weights(2), atol=0, rtol=0)
    noise(9).save(rows.with_name("0.png"))
    with pytest.raises(Exception, match="dataset"):
        step_on_pictures("Qwen2.5-VL", *settings, "trainer.total_training_steps=3", folder=tmp_path / "run")


def test_a_rollout_of_its_own_gets_each_new_tower(step_on_pictures):
    settings = [*ahead("separate_async", 0), "trainer.total_training_steps=3", f"{ACTOR}.optim.lr=1e-2"]
    run = step_on_pictures("Gemma 3", *settings, "trainer.v1.separate_async.parameter_sync_step=1")
    assert [line[GAP] < 1e-3 for line in run.metrics] == [True] * 3


def test_a_model_whose_pictures_we_would_compute_wrongly_is_refused_at_load(step_on_pictures, monkeypatch):
    monkeypatch.setattr(vision, "ATTEND_BOTH_WAYS", ())
    with pytest.raises(WorkerError, match="cannot be trained on pictures: with one, its results differ"):
        step_on_pictures("Gemma 3")


def test_what_cannot_see_is_refused_before_the_run(step_on_pictures, tiny, vision_model):
    with pytest.raises(ModelError, match="the run has pictures, but it has no vision tower"):
        step_on_pictures("SmolVLM", f"{MODEL}.path={tiny.model}")
    with pytest.raises(ModelError, match=r"mm_processor_kwargs has max_pixel, and it takes only .*max_pixels"):
        step_on_pictures("Qwen3-VL", "+data.mm_processor_kwargs.max_pixel=1000")
    with pytest.raises(DataError, match=r"rows.jsonl, row 1: it has a picture, but data.use_images is false"):
        step_on_pictures("SmolVLM", "data.use_images=false")


def test_the_report_shows_thumbnails(step_on_pictures):
    run = step_on_pictures("SmolVLM")
    assert main(["report", str(run.folder)]) == 0
    assert re.search(
        r'<img class="thumbnail" src="data:image/jpeg;base64,/9j/', (run.folder / "report.html").read_text()
    )
