import pytest

from verl_lite.reward.scorers import compute_score


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("so #### 72", "72", 1),
        ("#### 72\n" + "and more words " * 40, "72", 1),
        ("#### 5 no wait #### 72.", 72, 1),
        ("#### 72 no wait #### 5", "72", 0),
        ("#### $1,200.00", "1200", 1),
        ("####-3", "-3", 1),
        ("#### 3", "-3", 0),
        ("#### 72.5", "72", 0),
        ("#### 1000", "First add 1 and 999.\n#### 1,000", 1),
        ("The answer is 72", "72", 0),
        ("", "0", 0),
    ],
)
def test_gsm8k_reads_the_last_marked_number(response, truth, score):
    assert compute_score("openai/gsm8k", response, truth) == score


@pytest.mark.parametrize("truth", [None, "seventy-two"])
def test_a_ground_truth_that_nothing_could_match_is_an_error(truth):
    with pytest.raises(ValueError, match="ground truth"):
        compute_score("openai/gsm8k", "#### 72", truth)


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        (r"so $\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"\boxed{3} or rather \boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"\boxed{\sqrt{8}} or rather \boxed{3}", r"2\sqrt{2}", 0),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}", 1),
        (r"\boxed{\frac{1}{2}", r"\frac{1}{2}", 0),
        ("It is 4", "4", 0),
    ],
)
def test_math_compares_the_last_box_symbolically(response, truth, score):
    pytest.importorskip("math_verify")
    assert compute_score("lighteval/MATH", response, truth) == score


@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("Answer: 3\nNo.\nAnswer: 34", True),
        ("**Answer:** $\\frac{68}{2}$.", True),
        ("Answer: \\boxed{034}", True),
        ("Final answer:\n$$\n\\boxed{34}\n$$", True),
        ("So \\boxed{34}", True),
        ("\\boxed{34}\nAnswer: 35", False),
        ("34", False),
    ],
)
@pytest.mark.parametrize("source", ["math_dapo", "aime2024"])
def test_dapo_and_aime_score_plus_or_minus_one(source, response, right):
    pytest.importorskip("math_verify")
    result = compute_score(source, response, "34")
    assert (result["score"], result["acc"]) == ((1, 1) if right else (-1, 0))
