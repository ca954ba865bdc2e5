import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.agents.chat import chat_overrides, environment
from tests.runs import MODEL, ROLLOUT, Run
from verl_lite.cli.main import main
from verl_lite.evaluation.targets import Target, configs_for
from verl_lite.tracking.statistics import Answer, paired_difference, summarize

SAMPLED = f"{ROLLOUT}.val_kwargs={{n: 6, do_sample: true, temperature: 1}}"


@pytest.fixture
def evaluate(on_warm_workers, tmp_path):
    numbers = itertools.count()

    def run(*arguments, code=0):
        out = tmp_path / f"out{next(numbers)}"
        with on_warm_workers():
            assert main(["eval", *map(str, arguments), "--out", str(out)]) == code
        return out

    return run


@pytest.fixture(scope="module")
def run(train):
    settings = ["reward.custom_reward_function.name=in_parts", "algorithm.adv_estimator=gae", SAMPLED]
    return train(*settings, "trainer={save_freq: 1, test_freq: 1, val_before_train: true}", workers=2)


def read(folder, name="summary.json"):
    return json.loads((folder / name).read_text())


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_checkpoint_gives_its_steps_validation_and_stays_as_it_is(run, evaluate):
    before, out = contents(run.folder), evaluate(run.folder / "global_step_1", "--n", 6)
    lines, summary, logged = Run(out).lines("responses.jsonl"), read(out)["copy"], run.metrics[1]
    assert [line["response_ids"] for line in lines] == [
        line["response_ids"] for line in run.lines("validation/1.jsonl")
    ]
    assert contents(run.folder) == before
    passed = np.array([line["acc"] for line in lines]).reshape(43, 6)
    for k in (1, 2, 4, 6):
        by_counting = np.mean([any(some) for row in passed for some in itertools.combinations(row, k)])
        assert summary[f"pass@{k}"] == pytest.approx(by_counting) == logged[f"val-aux/copy/acc/pass@{k}"]
    assert summary["mean"] == pytest.approx(passed.mean()) == logged["val-core/copy/acc/mean@6"]
    assert (
        summary["stderr"] == pytest.approx(passed.mean(1).std(ddof=1) / 43**0.5) == logged["val-aux/copy/acc/stderr@6"]
    )
    assert summary["maj@6"] == logged["val-aux/copy/acc/maj@6"] and summary["score_mean"] != summary["mean"]
    assert summary["cut_off"] == pytest.approx(Counter(line["finish_reason"] for line in lines)["length"] / 258)
    assert summary["length_mean"] == pytest.approx(np.mean([len(line["response_ids"]) for line in lines]))


def test_a_model_and_all_checkpoints_are_compared_on_the_same_prompts(run, tiny, evaluate, capsys):
    out = evaluate(tiny.model, run.folder, "--all-checkpoints")
    summaries, comparison = read(out), read(out, "comparison.json")
    assert list(summaries) == ["model", "global_step_1", "global_step_2"]
    means = [summary["copy"]["mean"] for summary in summaries.values()]
    assert means == pytest.approx([line["val-core/copy/acc/mean@6"] for line in run.metrics])
    first, last = (
        np.array([line["acc"] for line in Run(out / name).lines("responses.jsonl")])
        for name in ("model", "global_step_2")
    )
    changes, found = (last * 1.0 - first).reshape(43, 6).mean(1), comparison["global_step_2"]["copy"]
    margin = 2.018082 * changes.std(ddof=1) / 43**0.5  # Student's t with 42 degrees of freedom.
    assert found["interval"] == pytest.approx([changes.mean() - margin, changes.mean() + margin], abs=1e-6)
    assert "change" in capsys.readouterr().out and read(out / "global_step_2") == summaries["global_step_2"]


def test_a_lone_lora_checkpoint_is_sampled_where_n_asks_for_it(train, evaluate, tmp_path):
    trained = train(f"{MODEL}.lora_rank=2", "trainer={save_freq: 2, test_freq: 2}")
    alone = shutil.copytree(trained.folder / "global_step_2", tmp_path / "lr=1" / "global_step_2")
    assert read(evaluate(alone))["copy"]["mean"] == pytest.approx(trained.metrics[-1]["val-core/copy/acc/mean@1"])
    summary = read(evaluate(alone, "--n", 4, "--threshold", 0.5, "data.val_max_samples=9"))["copy"]
    assert summary["pass@4"] > summary["pass@1"] and summary["responses"] == 36 and "maj@4" not in summary


def test_a_plain_model_in_an_environment(evaluate, tmp_path):
    model, *settings = chat_overrides(tmp_path)
    out = evaluate(model.partition("=")[2], *settings, *environment("Riddle"), "--n", 2, "data.train_files=absent")
    assert {len(line["messages"]) for line in Run(out).lines("responses.jsonl")} == {4}
    assert 0 < read(out)["secret"]["mean"] < 0.5


def test_refusals(run, train, tiny, evaluate, tmp_path, capsys):
    (tmp_path / "out0").mkdir()
    (tmp_path / "out0/mine").write_text("mine")
    cases = {
        "not an empty folder": [run.folder],
        "no checkpoint": [train().folder],
        "no model folder": [run.folder, tmp_path / "absent"],
        "has the trained weights": [run.folder, f"{MODEL}.lora_rank=2"],
        "Name what to evaluate": ["data.val_files=x"],
    }
    for expected, arguments in cases.items():
        assert not (evaluate(*arguments, code=2) / "summary.json").exists() and expected in capsys.readouterr().err


def test_the_majority_and_a_single_prompt():
    def answers(*predictions):
        return [Answer(float(one == "7"), 0, one, 1, False) for one in predictions]

    prompts = [answers("7", "7", "8", None), answers("8", "7", None, None), answers(None, None, None, None)]
    assert summarize(prompts, 4, 1)["maj@4"] == (1 + 0.5 + 0) / 3
    assert summarize(prompts[:1], 4, 1)["stderr"] is None is paired_difference([0], [1])["interval"]
    assert paired_difference([0, 0], [1, 3])["interval"] == pytest.approx([2 - 12.7062, 2 + 12.7062], abs=1e-4)


def test_a_preset_lends_neither_its_adapter_nor_its_training_limits(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [long_ulysses, _self_]\nactor_rollout_ref: {model: {lora_adapter_path: a}}"
    )
    (config,) = configs_for([Target("owner/model")], [], ("mine", str(tmp_path)), 4)
    assert (config.actor_rollout_ref.model.uses_lora, config.max_sequence_length > 30_000) == (False, True)
