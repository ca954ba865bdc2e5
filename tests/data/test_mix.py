"""A weighted mix of sources, each with its own reward, tools or environment."""

import json
from collections import Counter

import numpy as np
import pytest

from tests.agents.chat import USER_CODE, chat_overrides
from tests.runs import ROLLOUT, VARIED, ahead
from verl_lite import ConfigError, load_config
from verl_lite.cli.main import main
from verl_lite.config.loading import config_to_yaml
from verl_lite.config.mix import GeneratorConfig
from verl_lite.config.secrets import shareable
from verl_lite.data.mix import MixSampler
from verl_lite.data.sources import generated_rows
from verl_lite.errors import RefusedError
from verl_lite.preflight.settle import settle_reward_functions
from verl_lite.report.page import write_report
from verl_lite.reward.arguments import RewardRequest
from verl_lite.reward.pool import RewardPool

CODE = """
import itertools

def letters(split):
    for letter in itertools.cycle("abc" if split == "train" else "d"):
        yield {"prompt": letter, "reward_model": {"ground_truth": letter}}

def no_split():
    return [{"prompt": "a"}]

def seven(solution_str):
    return 7 + len(solution_str) / 100

def one(solution_str):
    return 1

def needs(level):
    return level

class Twice:
    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "a", -1, self.turns == 2
"""
NO_FILES = ("data.train_files=[]", "data.val_files=null")
SCHEDULE = [[1, 0.0], [101, 4.0]]


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    file = tmp_path_factory.mktemp("mix") / "mixed_tasks.py"
    file.write_text(CODE)
    return file


@pytest.fixture(scope="module")
def three(tiny, code):
    """Their weights are 3, 1, and one that rises from 0 to 4."""
    files = f"train_files: {tiny.folder}/train.jsonl"
    settings = [
        f"data.sources.{name}={{{files}, weight: {weight}}}"
        for name, weight in zip("xyz", (3, 1, SCHEDULE), strict=True)
    ]
    return [*NO_FILES, *settings, "data.sources.y.train_max_samples=5"]


def owed(steps, batch):
    weights = np.array([[3, 1, min(4, 4 * step / 100)] for step in range(steps)])
    return (batch * weights / weights.sum(1, keepdims=True)).cumsum(0)


def test_each_source_stays_within_a_row_of_its_share_and_goes_through_all_its_rows(three):
    rows_of = {"x": range(50), "y": range(50, 55), "z": range(55, 100)}
    sampler = MixSampler(load_config(three).data, rows_of, seed=1)
    batches = [sampler.take(8, step) for step in range(1, 201)]
    counts = np.array([np.histogram(batch, [0, 50, 55, 100])[0] for batch in batches])
    assert np.abs(counts.cumsum(0) - owed(200, 8)).max() < 1.5
    of_x = [row for batch in batches for row in batch if row < 50]
    assert sorted(of_x[:50]) == sorted(of_x[50:100]) == list(range(50)) and of_x[:50] != of_x[50:100]


@pytest.mark.parametrize("mode", [[], ahead("colocate_async", 2)], ids=["sync", "async"])
def test_200_steps_keep_the_shares_and_a_resume_draws_the_same_rows(mode, train, three, tmp_path):
    quick = [
        *three,
        *mode,
        f"{ROLLOUT}.n=1",
        "algorithm.adv_estimator=reinforce_plus_plus",
        "data.max_response_length=1",
    ]
    whole = train(*quick, "trainer.total_training_steps=200", "trainer.save_freq=195")
    counts = [[line[f"sources/{name}/prompts"] for name in "xyz"] for line in whole.metrics]
    assert np.abs(np.cumsum(counts, 0) - owed(200, 8)).max() <= 8

    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.folder}/global_step_195"]
    resumed = train(*quick, "trainer.total_training_steps=200", *resuming)

    def rows(run):
        return Counter((line["source"], line["row"]) for step in range(196, 201) for line in run.responses(step))

    assert rows(resumed) == rows(whole)


@pytest.fixture(scope="module")
def mixed(train, code, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    rows = folder / "rows.jsonl"
    sources = {
        "short": {
            "generator": {"path": str(code), "name": "letters", "train_rows": 9, "val_rows": 2},
            "max_response_length": 2,
            "reward": {"custom_reward_function": {"path": str(code), "name": "seven"}},
        },
        "tool": {
            "train_files": str(rows),
            "multi_turn": {"function_tool_path": str(USER_CODE), "format": "hermes", "tool_prompt": "none"},
        },
        "game": {
            "weight": 2,
            **{"train_files": str(rows), "val_files": str(rows), "val_max_samples": 2},
            "reward": {"custom_reward_function": {"path": None}},
            "multi_turn": {"environment": {"path": str(code), "name": "Twice"}},
        },
    }
    as_override = json.dumps(sources).replace('"', "")
    return train(
        *chat_overrides(folder),
        *NO_FILES,
        f"data.sources={as_override}",
        "trainer.test_freq=2",
        "trainer.save_last=true",
    )


def test_each_source_has_its_own_reward_turns_length_and_metrics(mixed):
    last = mixed.metrics[-1]
    assert [last[f"sources/{name}/prompts"] for name in ("short", "tool", "game")] == [2, 2, 4]
    assert 7 <= last["sources/short/score/min"] < 8 and last["sources/short/response_length/mean"] <= 2
    assert 0 <= last["sources/tool/score/mean"] <= 1 and "sources/tool/tools/call_frequency" in last
    assert last["sources/game/score/mean"] == -2 and "sources/short/num_turns/mean" not in last
    assert last["val-core/short/acc/mean@1"] >= 7 and last["val-core/game/secret/reward/mean@1"] == -2
    line = next(line for line in mixed.responses() if line["source"] == "short")
    assert line["row"].startswith("letters('train'), row") and line["gts"] in "abc" and line["gts"] in line["input"]


def test_the_saved_config_and_the_report_keep_the_sources(mixed):
    config = load_config([], str(mixed.folder / "config.yaml"))
    assert config.by_source()["tool"].reward.custom_reward_function == config.reward.custom_reward_function
    assert config.by_source()["game"].actor_rollout_ref.rollout.multi_turn.max_turn_length == 3
    page = write_report([mixed.folder]).read_text()
    for name in ("short", "tool", "game"):
        assert f'<span class="tag">{name}</span>' in page and f"> {name}</label>" in page
        assert f"sources/{name}/score/mean" in page


def test_eval_scores_each_source_of_a_mix(mixed, on_warm_workers, tmp_path, capsys):
    with on_warm_workers():
        assert main(["eval", str(mixed.folder), "--out", str(tmp_path / "scores")]) == 0
    shown = capsys.readouterr().out
    assert "game/secret" in shown and "short" in shown


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sources.xx.weight=2"], "data.sources.xx: this source has no training rows.*are x, y, z"),
        (["data.sources.y.weight=-1"], "data.sources.y.weight: .*cannot be negative"),
        (["data.sources.y.weight=much"], "data.sources.y.weight: much is not valid"),
        (["data.sources.z.weight=[[5,1],[5,2]]"], "data.sources.z.weight: .*rising order"),
        (["data.sources.x.weight=0", "data.sources.y.weight=0"], "every weight is 0 at step 1"),
        (["data.sources.x.multi_turn.tols=a"], "data.sources.x.multi_turn.tols"),
        (["data.sources.x.multi_turn.environment.name=A"], "data.sources.x.multi_turn.environment.path: name the file"),
        (["data.sources.x.reward.on_error=skip"], "set it as reward.on_error"),
        (["data.sources.x.max_response_length=600"], "use  data.max_response_length=600"),
        (["data.train_files=rows.jsonl"], "Move it to data.sources.NAME.train_files"),
    ],
)
def test_a_bad_mix_is_refused_with_its_place(overrides, message, three):
    with pytest.raises(ConfigError, match=f"(?s){message}"):
        load_config([*three, *overrides])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("y.reward.custom_reward_function.path=null", "In data.sources.y: No scorer for the data source 'copy'"),
        ("z.reward.custom_reward_function={path: CODE, name: needs}", "In data.sources.z: .*argument: 'level'"),
        ("w.generator={path: CODE, name: no_split, val_rows: 1}", "In data.sources.w: .*no parameter `split`"),
    ],
)
def test_each_source_is_tried_with_its_own_rows_and_reward(setting, message, train, three, code):
    with pytest.raises(RefusedError, match=message):
        train(*three, "reward.num_workers=0", f"data.sources.{setting.replace('CODE', str(code))}")


def test_a_sources_variables_are_stored_as_references(three, monkeypatch):
    monkeypatch.setenv("JUDGE", "Zq7-very-private-41")
    key = "data.sources.x.reward.custom_reward_function.reward_kwargs.api_key"
    config = load_config([*three, f"{key}=${{oc.env:JUDGE}}"])
    for stored in (config_to_yaml(config), str(shareable(config))):
        assert "${oc.env:JUDGE}" in stored and "private" not in stored


def test_a_sources_name_makes_no_secret(three):
    config = load_config([*three, "data.sources.guess_password={train_files: rows.jsonl, prompt_key: question}"])
    assert shareable(config)["data"]["sources"]["guess_password"]["prompt_key"] == "question"


def test_a_source_keeps_the_runs_other_keyword_arguments(three):
    function = "reward.custom_reward_function"
    run = f"{function}={{path: a.py, reward_kwargs: {{bonus: 0.2, strict: true}}}}"
    own = [f"data.sources.x.{function}.reward_kwargs.bonus=0.5", f"data.sources.y.{function}.path=b.py"]
    configs = load_config([*three, run, *own]).by_source().values()
    arguments = [one.reward.custom_reward_function.reward_kwargs for one in configs]
    assert arguments == [{"bonus": 0.5, "strict": True}, {}, {"bonus": 0.2, "strict": True}]


def test_each_generator_gets_the_helpers_beside_it(tmp_path):
    for task in "ab":
        (tmp_path / task).mkdir()
        (tmp_path / task / "task_helpers.py").write_text(f"TASK = {task!r}")
        (tmp_path / task / "rows.py").write_text("from task_helpers import TASK\ndef generate(): yield {'a': TASK}")
    generators = [GeneratorConfig(path=str(tmp_path / task / "rows.py")) for task in "aba"]
    assert [next(generated_rows(one, "generator://train"))[1]["a"] for one in generators] == list("aba")


def test_a_source_chooses_among_the_functions_from_python_by_name(three):
    def right(solution_str):
        return 1

    def brief(solution_str):
        return 0

    own = "data.sources.x.reward.custom_reward_function={name: [brief, right], weights: [1, 0.1]}"
    config = settle_reward_functions(load_config([*three, own, "reward.num_workers=0"]), (right, brief))
    pool = RewardPool(config.by_source()["x"].reward, functions=(right, brief))
    pool.check({"x"})
    scoring = pool.submit([RewardRequest("x", "a", None, {}, "a row")])
    pool.work()
    assert scoring.result()[0].score == pytest.approx(0.1)


def test_gdpo_trains_a_source_that_has_none_of_its_components(train, three, code):
    """The source z has the components, and no weight at this step."""
    algorithm = "algorithm={adv_estimator: gdpo, gdpo_reward_keys: [seven]}"
    components = f"data.sources.z.reward.custom_reward_function={{path: {code}, name: [seven, one]}}"
    run = train(*three, *VARIED, algorithm, components, "reward.num_workers=0", "trainer.total_training_steps=1")
    assert run.metrics[-1]["sources/z/prompts"] == 0 and run.metrics[-1]["actor/grad_norm"] > 0
