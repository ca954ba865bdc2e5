import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests import plain
from tests.planted import plant
from tests.runs import ACTOR, MODEL, VARIED, Run, relative_gap
from tests.tiny import save_model
from verl_lite import CheckpointError, ClusterError, RunFailedError, WorkerError
from verl_lite.cli.main import main
from verl_lite.config.schema import TrainerConfig
from verl_lite.run import drafts
from verl_lite.run import manifest as manifests
from verl_lite.run.run_folder import RunFolder
from verl_lite.utils.checksums import checksum_of

PPO = (
    *("algorithm.adv_estimator=gae", "algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.type=adaptive"),
    *("algorithm.kl_ctrl.horizon=40", "algorithm.kl_ctrl.kl_coef=0.1", f"{ACTOR}.ppo_mini_batch_size=4"),
    f"{ACTOR}.shuffle=true",
)
ALGORITHMS = {"grpo": (), "ppo": PPO, "lora": (f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true")}
# 20 rows make an epoch of two steps.
SAVING = (*VARIED, "trainer.save_freq=1", "data.train_max_samples=20", f"{ACTOR}.optim.lr_warmup_steps=2")
FIXTURE = Path(__file__).with_name("format_1")


def steps(count):
    return f"trainer.total_training_steps={count}"


def results(run):
    return [{k: v for k, v in line.items() if not k.startswith(("timing_s", "perf"))} for line in run.metrics]


def checkpoints(run):
    return sorted(int(path.name.rpartition("_")[2]) for path in run.folder.glob("global_step_*"))


@pytest.fixture(scope="module")
def unbroken(train):
    runs = {}

    def get(name):
        if name not in runs:
            runs[name] = train(*SAVING, *ALGORITHMS[name], steps(4), workers=2)
        return runs[name]

    return get


def assert_identical(run, expected, name):
    for role in ("actor", "critic") if name == "ppo" else ("actor",):
        assert relative_gap(run.saved(4, role), expected.saved(4, role)) == 0
    assert results(run) == results(expected)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_resumed_run_is_bit_identical(name, train, unbroken, tmp_path):
    train(*SAVING, *ALGORITHMS[name], steps(3), workers=2, folder=tmp_path)
    assert_identical(train(*SAVING, *ALGORITHMS[name], steps(4), workers=2, folder=tmp_path), unbroken(name), name)


@pytest.mark.parametrize(("name", "call"), [("grpo", 4), pytest.param("ppo", 14, marks=pytest.mark.slow)])
def test_a_killed_and_restarted_run_is_bit_identical(name, call, train, unbroken, tmp_path):
    settings = [plant(tmp_path, "kill", call=call, rank=1), "trainer.max_restarts=1", "trainer.save_freq=2"]
    run = train(*SAVING, *ALGORITHMS[name], steps(4), *settings, workers=2, folder=tmp_path)
    assert_identical(run, unbroken(name), name)
    (restart,) = (event for event in run.lines("events.jsonl") if event["kind"] == "restart")
    assert restart["step"] == 4 and "SIGKILL" in restart["message"]
    assert not (tmp_path / "failure.json").exists()


@pytest.mark.parametrize(("workers", "ulysses"), [(1, 1), (4, 1), (4, 2)])
def test_a_checkpoint_of_two_workers_resumes_on_others(workers, ulysses, train, unbroken):
    expected = unbroken("ppo")
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={expected.folder}/global_step_2"]
    run = train(*SAVING, *PPO, steps(3), *resume, f"{ACTOR}.ulysses_sequence_parallel_size={ulysses}", workers=workers)
    for role in ("actor", "critic"):
        ours, theirs = run.saved(3, role), expected.saved(3, role)
        assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-5


@pytest.mark.parametrize("fault", ["kill afterwards", "disk full"])
def test_a_failed_save_leaves_the_one_kept_checkpoint_whole(fault, train, tmp_path):
    settings = [*SAVING, "trainer.max_actor_ckpt_to_keep=1", steps(3), plant(tmp_path, fault, "save", call=2)]
    with pytest.raises(WorkerError, match=r"actor\.save"):
        train(*settings, folder=tmp_path)
    assert checkpoints(Run(tmp_path)) == [1]
    run = train(*settings, folder=tmp_path)
    assert checkpoints(run) == [3] and [line["step"] for line in run.metrics] == [1, 2, 3]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "3"


def test_each_save_has_a_new_draft_and_the_driver_reads_no_shard(train, monkeypatch):
    read = []
    monkeypatch.setattr(manifests, "checksum_of", lambda path: read.append(path) or checksum_of(path))
    drafted, check_shards = [], drafts.check_shards
    monkeypatch.setattr(drafts, "check_shards", lambda *both: drafted.append(min(both[0])) or check_shards(*both))
    run = train(*SAVING, f"{ACTOR}.checkpoint.save_contents=[hf_model]", workers=2)
    assert {path.name for path in read} == {".metadata"} and len(set(drafted)) == 2
    manifests.Manifest.read(run.folder / "global_step_2")


@pytest.mark.parametrize(("on_disk", "written"), [(None, "9:0"), (4, "9:0"), (4, "4:0"), (9, None)])
def test_a_shard_that_is_missing_short_or_from_no_rank_fails_the_save(on_disk, written, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "SHARED_FOLDER_WAIT_S", 0)
    shard = tmp_path / "__1_0.distcp"
    if on_disk:
        shard.write_bytes(bytes(on_disk))
    with pytest.raises(RunFailedError, match=r"not whole: .*__1_0\.distcp.*metadata needs 9"):
        drafts.check_shards({shard: 9}, {shard: written} if written else {})


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, unbroken, tmp_path, caplog):
    shutil.copytree(unbroken("grpo").folder, tmp_path, dirs_exist_ok=True)
    shard = next((tmp_path / "global_step_4" / "actor").glob("*.distcp"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert_identical(train(*SAVING, steps(4), workers=2, folder=tmp_path), unbroken("grpo"), "grpo")
    assert "global_step_4 is damaged" in caplog.text and shard.name in caplog.text
    for manifest in tmp_path.glob("global_step_*/manifest.json"):
        manifest.write_text("{")
    with pytest.raises(CheckpointError, match=r"No checkpoint .* is whole"):
        train(*SAVING, steps(5), folder=tmp_path)


def test_another_model_or_dataset_is_refused_saying_which(train, unbroken, tiny, tmp_path):
    folder = unbroken("grpo").folder
    changes = {
        "model": f"{MODEL}.path={save_model(tmp_path, seed=5)}",
        "dataset": f"data.train_files={tiny.folder}/uneven.jsonl",
        "critic": "algorithm.adv_estimator=gae",
        "trained weights": f"{MODEL}.lora_rank=2",
    }
    for name, change in changes.items():
        with pytest.raises(CheckpointError, match=f"another run:\n- {name}: it has [^\n]*\nChoose"):
            train(*SAVING, steps(5), change, folder=folder)


def test_starting_again_loses_nothing_and_a_finished_run_is_left_alone(train, tmp_path):
    first = train(*SAVING, steps(3), folder=tmp_path).metrics
    assert train(*SAVING, steps(3), folder=tmp_path).metrics == first
    run = train(*SAVING, steps(1), "trainer.resume_mode=disable", folder=tmp_path)
    (earlier,) = map(Run, (tmp_path / "superseded").iterdir())
    assert (checkpoints(run), len(run.metrics)) == ([1], 1)
    assert (checkpoints(earlier), earlier.metrics) == ([1, 2, 3], first)


def test_two_runs_cannot_write_one_folder(train, tmp_path):
    with (
        RunFolder(TrainerConfig(default_local_dir=str(tmp_path))).held(),
        pytest.raises(ClusterError, match=r"Another run \(pid \d+"),
    ):
        train(folder=tmp_path)


def test_the_best_checkpoint_is_kept(train):
    metric = "val-core/copy/acc/mean@1"
    best = [f"trainer.best_checkpoint_metric='{metric}'", "trainer.best_checkpoint_mode=min", "trainer.test_freq=1"]
    run = train("trainer.save_freq=9", "trainer.max_actor_ckpt_to_keep=1", steps(9), *best)
    lowest = min(run.metrics, key=lambda line: line[metric])["step"]
    assert checkpoints(run) == [lowest, 9]
    assert (run.folder / "best_checkpointed_iteration.txt").read_text() == str(lowest)


def test_export_and_hf_model_hold_the_trained_weights_and_the_tokenizer(train, tmp_path, capsys):
    run = train(*SAVING, f"{ACTOR}.checkpoint.save_contents=[model,hf_model]", workers=2)
    assert main(["export", str(run.folder), "--out", str(tmp_path)]) == 0
    for folder in (tmp_path, run.folder / "global_step_2" / "actor" / "huggingface"):
        assert relative_gap(dict(plain.load(folder).named_parameters()), run.weights(2)) == 0
        assert AutoTokenizer.from_pretrained(folder).encode("a >") == [3, 2]
    assert main(["export", str(run.folder), "--out", str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_a_lora_checkpoint_exports_merged_or_as_an_adapter_that_can_be_continued(train, unbroken, tiny, tmp_path):
    from peft import PeftModel

    run = unbroken("lora")
    assert all("lora_" in name for name in run.weights(4))
    assert run.metrics[0]["actor/kl_loss"] == 0 < run.metrics[-1]["actor/kl_loss"]
    assert run.metrics[-1]["training/rollout_log_probs_diff_max"] < 1e-4
    assert main(["export", f"{run.folder}/global_step_4", "--out", f"{tmp_path}/merged"]) == 0
    assert main(["export", f"{run.folder}/global_step_4", "--out", f"{tmp_path}/adapter", "--adapter"]) == 0
    tokens, adapted = (
        torch.tensor([[3, 4, 5, 2]]),
        PeftModel.from_pretrained(plain.load(tiny.model), tmp_path / "adapter"),
    )
    assert torch.allclose(plain.load(tmp_path / "merged")(tokens).logits, adapted(tokens).logits, atol=1e-5)
    assert not torch.allclose(plain.load(tiny.model)(tokens).logits, adapted(tokens).logits, atol=1e-3)
    continued = train(*SAVING, steps(1), f"{MODEL}.lora_adapter_path={tmp_path}/adapter", f"{ACTOR}.optim.lr=0")
    assert relative_gap(continued.weights(1), run.weights(4)) == 0


def test_a_format_1_checkpoint_resumes_and_exports(train, tmp_path):
    """The fixture is two steps of PPO on two workers, and expected.json is its third. Never write it again."""
    shutil.copytree(FIXTURE / "run", tmp_path / "run")
    own = [f"{MODEL}.path={FIXTURE}/model", f"data.train_files={FIXTURE}/train.jsonl"]
    run = train(*SAVING, *PPO, *own, steps(3), folder=tmp_path / "run")
    assert [line["step"] for line in run.metrics] == [1, 2, 3]
    for name, value in json.loads((FIXTURE / "expected.json").read_text()).items():
        assert run.metrics[-1][name] == pytest.approx(value, rel=1e-3, abs=1e-6)
    assert main(["export", f"{FIXTURE}/run/global_step_2", "--out", f"{tmp_path}/out"]) == 0
    assert relative_gap(dict(plain.load(tmp_path / "out").named_parameters()), Run(FIXTURE / "run").weights(2)) == 0


def test_a_newer_format_is_refused(train, tmp_path):
    manifest = train(*SAVING, steps(1), folder=tmp_path).folder / "global_step_1" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="has format 99"):
        train(*SAVING, folder=tmp_path)
