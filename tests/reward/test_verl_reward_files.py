import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from verl_lite.config.rewards import RewardConfig
from verl_lite.errors import ConfigError
from verl_lite.reward.pool import RewardPool, RewardRequest
from verl_lite.supervisor.imports import ALIASES
from verl_lite.verl_aliases.verl.utils import reward_score
from verl_lite.verl_aliases.verl.utils.reward_score import (
    gsm8k,
    math_batch,
    math_dapo,
    math_reward,
    math_verify,
    prime_math,
    search_r1_like_qa_em,
)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(name, source=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)

    return write_file


def pool_for(path, manager="naive"):
    return closing(RewardPool(RewardConfig(custom_reward_function={"path": path}, reward_manager={"name": manager})))


def score_with(path):
    with pool_for(path) as pool:
        pool.check({"openai/gsm8k"})
        return pool.submit([RewardRequest("openai/gsm8k", r"\boxed{7} #### 7", "7", {}, "row 0")]).result(60)[0].score


def test_every_form_of_import_works_and_only_in_the_reward_process(write, tmp_path, monkeypatch):
    # An earlier test may have run a user's file in this process.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry != str(ALIASES)])
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        monkeypatch.delitem(sys.modules, name)
    source = """
import multiprocessing
import verl.utils.reward_score.math_dapo
import verl.utils.reward_score.math as old_math
from verl.utils import reward_score
from verl.utils.reward_score import _default_compute_score, default_compute_score, gsm8k, math_reward
from verl.utils.reward_score.gsm8k import extract_solution

def in_child(*row):
    return gsm8k.compute_score(*row)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    from verl.utils.reward_score import prime_math

    row = solution_str, ground_truth
    with multiprocessing.get_context("spawn").Pool(1) as children:
        total = children.apply(in_child, row)
    total += math_reward.compute_score(*row) + old_math.compute_score(*row) + prime_math.compute_score(*row)[0]
    total += verl.utils.reward_score.math_dapo.compute_score(*row)["score"] + (extract_solution(solution_str) == "7")
    return total + reward_score.default_compute_score(data_source, *row, extra_info)
"""
    write("mine.py", source)
    write("verl/README.md")  # A checkout of verl, which Python would take for a namespace package.
    assert score_with("mine.py") == 7
    assert find_spec("verl") is None and "verl" not in sys.modules


def test_an_installed_verl_is_used(write, tmp_path, monkeypatch):
    write("site/verl/__init__.py", "SCORE = 3")
    write("mine.py", "import verl\ndef compute_score(): return verl.SCORE")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert score_with("mine.py") == 3


@pytest.mark.parametrize(
    "line",
    [
        "from verl import DataProto",
        "import verl.workers.reward_manager",
        "from verl.utils.reward_score import prime_code",
        "import verl; verl.DataProto",
    ],
)
def test_any_other_part_of_verl_is_refused_with_advice(write, line):
    write("mine.py", line)
    with pytest.raises(ConfigError, match=r"(?s)line 1.*can import only verl\.utils\.reward_score.*gsm8k.*Copy"):
        score_with("mine.py")


@pytest.mark.parametrize(
    "path",
    ["pkg://tasks.sums.score", "pkg://tasks/sums/score", "file://tasks/sums/score.py", "file://{}/tasks/sums/score.py"],
)
def test_verls_ways_to_name_a_file_in_a_package(write, tmp_path, path):
    write("tasks/__init__.py", "ONE = 1")
    write("tasks/sums/__init__.py", "from .score import compute_score")
    write("tasks/sums/parts.py", "from tasks import ONE\nTWO = 2 * ONE")
    write("tasks/sums/score.py", "from .. import ONE\nfrom .parts import TWO\ndef compute_score(): return ONE + TWO")
    assert score_with(path.format(tmp_path)) == 3


@pytest.mark.parametrize("path", ["my-rewards.v2/score.py", "rewards/__init__.py"])
def test_relative_imports_from_a_plain_folder_and_from_a_packages_own_file(write, path):
    write(path.partition("/")[0] + "/parts.py", "TWO = 2")
    write(path, "from . import parts\ndef compute_score(): return parts.TWO")
    assert score_with(path) == 2


def test_a_missing_module_is_named(write):
    with pytest.raises(ConfigError, match="there is no module absent in the working directory"):
        score_with("pkg://absent.score")


@pytest.mark.parametrize(
    ("parameters", "manager", "expected"),
    [
        ("solution_str, ground_truth=None", "naive", True),
        ("solution_strs, ground_truths", "batch", True),
        ("solution_str, **rest", "naive", False),
    ],
)
def test_check_finds_whether_the_function_names_a_ground_truth(write, parameters, manager, expected):
    write("mine.py", f"def compute_score({parameters}): return 1")
    with pool_for("mine.py", manager) as pool:
        pool.check(set())
        assert pool.takes_ground_truth is expected


def test_gsm8k_has_verls_options():
    responses = ["#### $1,200", "#### 5", "It is 1,200.", "#### 1200/2", "none"]
    assert [gsm8k.extract_solution(text) for text in responses] == ["1200", "5", None, None, None]
    assert [gsm8k.compute_score(text, "1200", format_score=0.1, score=2) for text in responses] == [2, 0.1, 0, 0.1, 0]
    assert [gsm8k.compute_score(text, "1200", "flexible", 0.1) for text in responses] == [1, 0.1, 1, 0.1, 0]


def test_math_has_verls_helpers():
    box = math_reward.last_boxed_only_string(r"\boxed{1} and \boxed{\frac{1}{2}}.")
    assert (box, math_reward.remove_boxed(box)) == (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}")
    assert math_reward.last_boxed_only_string("none") is None
    assert math_reward.is_equiv("0.5", r"\dfrac12") and not math_reward.is_equiv(None, "1")
    spellings = [r"\dfrac12", "x = 1/2", ".5", r"\frac{1}{2}\text{ cm}", r"\frac12^\circ"]
    assert set(map(math_reward.strip_string, spellings)) == {r"\frac{1}{2}"}
    assert math_batch.compute_score_batched(None, [r"\boxed{1}", "1"], ["1", "1"], None) == [1, 0]
    assert math_verify.compute_score("The answer is $0.5$", r"\frac12") == 1
    assert prime_math.compute_score(r"\boxed{2}", "3") == (False, False, "2")


def test_dapo_returns_what_verl_does():
    right = reward_score.default_compute_score("aime24", "Answer: $x = 1,000$ dollars", "1000")
    assert right == {"score": 1, "acc": True, "pred": "1000"} and right["acc"] is True
    assert math_dapo.compute_score("none", "1") == {"score": -1, "acc": False, "pred": "[INVALID]"}
    assert math_dapo.compute_score("Answer: 1", "1", strict_box_verify=True) == {
        "score": -1,
        "acc": False,
        "pred": None,
    }
    assert math_dapo.is_correct_strict_box(r"\boxed{1}", "1") == (1, "1")
    assert math_dapo.is_correct_minerva("Answer: 1", r"So \boxed{1}", gt_need_extract=True) == (True, "1")
    with pytest.raises(NotImplementedError, match="codecontests"):
        reward_score.default_compute_score("codecontests", "", "")


def test_search_has_exact_and_substring_matches():
    row = "<answer>In Paris.</answer>", {"target": ["paris"]}
    assert search_r1_like_qa_em.compute_score(*row, format_score=0.1) == 0.1
    assert search_r1_like_qa_em.compute_score_subem(*row) == 1
    assert search_r1_like_qa_em.em_check("The Paris", "paris") == 1
