import json
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from verl_lite.reward.results import read_result
from verl_lite.trainer.metrics import numeric_extras


@pytest.mark.parametrize(
    "result", [0.5, Decimal("0.5"), Fraction(1, 2), np.float16(0.5), np.array([[0.5]]), [0.5], {"score": (0.5,)}]
)
def test_any_single_number_is_a_score(result):
    assert read_result(result)[0] == 0.5


def test_a_score_may_come_with_a_dict():
    assert read_result((True, {"length": 3})) == (1.0, {"length": 3})


@pytest.mark.parametrize("result", [[], (1, 0), np.ones(2), 1j, 10**400, 10**5000, b"1", Decimal("nan")], ids=type)
def test_what_is_not_one_number_is_no_score(result):
    assert "not a finite number" in read_result(result)


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_no_extra_costs_the_score_or_breaks_a_metric_or_a_dump():
    loop, deep = [], []
    loop += [loop, loop]
    for _ in range(5000):
        deep = [deep]
    odd = {"large": 10**400, "larger": 10**5000, "float": 1e308, "keys": {(1, 2): 3}, "loop": loop, "deep": deep}
    odd |= {"surrogate": "\ud800", "object": Unprintable(), "set": {1}, "nan": np.nan, "complex": np.complex64(1j)}
    score, extras = read_result({"score": 1, "exact": Fraction(1, 4), 7: Decimal(2), **odd})
    assert (score, extras["keys"], extras["loop"]) == (1, {"(1, 2)": 3}, ["...", "..."])
    assert json.loads(json.dumps(extras, allow_nan=False, ensure_ascii=False).encode()) == extras
    series = numeric_extras([extras, extras])
    assert {name: values.mean() for name, values in series.items()} == {"exact": 0.25, "7": 2}


def test_a_score_past_float32_is_no_score():
    assert read_result({"score": -1e39}) == "returned the score -1e+39, which is too large for float32"
