import json
from pathlib import Path

import pytest

from verl_lite.reward.scorers import compute_score

GSM8K = Path(__file__).parents[3] / "shared" / "data" / "gsm8k"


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
        ("#### 3/5", "3/4", 0),
        ("#### 0.75", "3/4", 1),
        ("#### 3", "3/4", 0),
        ("#### 18.0", 18.0, 1),
        ("#### 3. Add the totals\nThe total is 40.", "3", 0),
        ("#### 18\n\n#### 2. Check\nIt holds.", "18", 1),
        ("#### 1.8 million", "1800000", 1),
    ],
)
def test_gsm8k_reads_the_last_marked_number(response, truth, score):
    assert compute_score("openai/gsm8k", response, truth) == score


EIGHTEEN = r"""
    18 eggs ; 18 dollars a day. ; **18** ; \boxed{18} ; \$18 ; $18$ ; 18% ; 18g ; 18 km/h ; 18! ; 36/2 ; 18 #### ;
    18 (eighteen) ; 18. The answer is 18. ; 18<|im_end|> ; 18</answer> ; 18 is the answer ; 18, as shown ; \(18\) ;
    18 years old ; 18 o'clock ; 18 times ; 9 * 2 = 18 ; 18-year-olds ; 18 of them ; 18 TVs ; 18 T-shirts ; 18.
"""


@pytest.mark.parametrize("answer", EIGHTEEN.split(";"))
def test_gsm8k_allows_what_leaves_the_number_as_it_is(answer):
    assert compute_score("openai/gsm8k", f"#### {answer.strip()}\n#### Explanation", "18") == 1


NOT_EIGHTEEN = r"""
    18/2 ; 18.5 ; 1,8 ; 1 8 ; 18,000 ; 18 000 ; 18e3 ; 18^2 ; 18² ; 18k ; 18x ; 18 1/2 ; 18½ ; 18-20 ; 18 or 20 ;
    18, 20 ; 18 to 20 ; 18 million ; 18 Million ; 18 hundred ; 18 thirds ; 18 and a half ; 18 or more ; 18:30 ; 18_9 ;
    18.0.1 ; 18 + 2 = 20 ; 18. No, 20 ; 18 is wrong ; 18 hours 30 minutes ; 18 squared ; 18\pi ; -18 ; 18万 ;
    18. That is wrong ; 18 (or twenty)
"""


@pytest.mark.parametrize("answer", NOT_EIGHTEEN.split(";"))
def test_gsm8k_compares_the_whole_answer(answer):
    assert compute_score("openai/gsm8k", f"#### 18\n#### {answer.strip()}", "18") == 0


@pytest.mark.skipif(not GSM8K.is_dir(), reason="GSM8K is not in ../shared/data")
def test_every_gsm8k_solution_earns_its_own_answer_and_no_other():
    lines = [line for path in GSM8K.glob("*.jsonl") for line in path.read_text(encoding="utf-8").split("\n") if line]
    assert len(lines) == 8792
    for solution in (json.loads(line)["answer"] for line in lines):
        truth = int(solution.rpartition("#### ")[2].replace(",", ""))
        assert [compute_score("openai/gsm8k", solution, str(number)) for number in (truth, truth + 1)] == [1, 0]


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
        (r"\boxed{40}", r"40\%", 1),
        (r"\boxed{31_7}", "31_5", 0),
        (r"$\boxed 4$", "4", 1),
        (r"\boxed{3} \fbox{4}", r"So it is $\boxed{4}$.", 1),
        (r"\boxed{}", "", 0),
    ],
)
def test_math_compares_the_last_box_symbolically(response, truth, score):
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
        ("First answer: 34\n" + "More thought. " * 50 + "\\boxed{35}", False),
        ("First answer: 35\n" + "More thought. " * 50 + "\\boxed{34}", True),
        ("\\boxed{35}\n" + "More thought. " * 50 + "\nAnswer: 34", True),
        ("Answer: 35. No, the answer: 34", True),
        ("Answer: 34\nI was told to use \\boxed{}", True),
        ("\\boxed{34}\nAnswer:", True),
        ("**Final Answer**:\n\\[\n34\n\\]", True),
        ("\\textbf{Answer:} 34", True),
        ("\\text{Answer: } 34", True),
        ("Answer: **34**.", True),
        ("Answer: $m + n = 34$", True),
        ("Answer: The value of $x$ is $34$. I hope that helps.", True),
        ("Answer: There are 34 ways.", True),
        ("Answer: a 34", True),
        ('Answer: "34"', True),
        ("Answer: 34 square units", True),
        ("Answer: It is not $34$", False),
        ("Answer: $34$ or $35$", False),
        ("Answer: 3 4", False),
        ("Answer: 34/2", False),
        ("Answer:\n34. First we add\n35. It is 40", False),
        ("Answer: 34 (sqrt(34))", False),
        ("Answer: 34! ways", False),
        ("\\boxed{34}\n\nExplanation of the answer:\nWe used algebra.", True),
        ("\\boxed{34} Let me verify the answer: it gives 5 = 5.", True),
        ("Answer: The least value is 34.", True),
        ("Answer: The sum of the two roots is 34.", True),
        ("Answer: at least $34$", False),
    ],
)
@pytest.mark.parametrize("source", ["math_dapo", "aime2024"])
def test_dapo_and_aime_score_plus_or_minus_one(source, response, right):
    result = compute_score(source, response, "34")
    assert (result["score"], result["acc"]) == ((1, 1) if right else (-1, 0))


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"The answer is 3, or rather \boxed{0.5}. This answer is exact.", 1),
        ("So the answer is $1/2$.", 1),
        ("Answer: 1/2", 1),
        ("We try 3. Then x = 0.5.", 1),
        ("We try 0.5. Then x = 3.", 0),
        *((f"So {claim} 0.5.", 0) for claim in ("x = 2 or x =", "x >=", "x <=", "x !=", "it cannot be")),
        (r"The answer is 0.5, or rather \boxed{3}", 0),
        ("", 0),
    ],
)
def test_numina_takes_the_marked_answer_or_the_closing_statement(response, score):
    assert compute_score("numina_olympiads", response, r"\frac{1}{2}") == score


@pytest.mark.parametrize(
    ("response", "truth", "score"),
    [
        ("<answer> the eiffel tower. </answer>", {"target": ["Louvre", "Eiffel Tower"]}, 1),
        ("<answer>Rome</answer> <answer>Paris</answer>", {"target": "Paris"}, 1),
        ("<answer>Paris</answer> <answer>Rome</answer>", ["Paris"], 0),
        ("<answer>US</answer>", '{"target": ["U.S."]}', 1),
        ("<answer>Paris or Rome</answer>", "Paris", 0),
        ("Paris", "Paris", 0),
        ("<answer>O\u2019Brien, 1990\u201391</answer>", "{'target': [\"O'Brien 1990-91\"]}", 1),
        ("<answer>35</answer>", "3.5", 0),
        ("<answer>5</answer>", "-5", 0),
        ("<answer>1,000</answer>", 1000, 1),
        ("<answer></answer>", "The The", 0),
        ("<answer>Paris</answer>" * 11, "Paris", 0.25),
    ],
)
def test_search_r1_matches_the_last_tagged_phrase(response, truth, score):
    assert compute_score("searchR1_nq", response, truth) == score


MARKED = {
    "openai/gsm8k": "#### {}",
    "lighteval/MATH": "\\boxed{{{}}}",
    "math_dapo": "Answer: {}",
    "numina_cn_k12": "The answer is {}",
}


def is_right(source, response, truth):
    result = compute_score(source, response, truth)
    return bool(result["acc"] if source == "math_dapo" else result)


@pytest.mark.parametrize("source", MARKED)
@pytest.mark.parametrize(
    ("answer", "truth", "right"),
    [
        (r"123456 \times 789", "97406784", False),
        ("1800%", "18", False),
        ("5 cents", r"\$5", False),
        ("5 cents", "$5", False),
        ("$5", "5 cents", False),
        ("58 ❌", "58", False),
        ("58 👎", "58", False),
        ("5✅8", "58", False),
        ("> 58", "58", False),
        ("58 ✅", "58", True),
        ("✔️ **58** 🎉", "58", True),
        (r"58 eggs \checkmark", "58", True),
        ("6/8", "0.75", True),
        ("220 * 10% = 22", "22", True),
        ("$5", r"\$5", True),
        ("$5$", "5 cents", True),
    ],
)
def test_holes_and_decorations(source, answer, truth, right):
    assert is_right(source, MARKED[source].format(answer), truth) == right


@pytest.mark.parametrize(
    ("source", "response"),
    [
        ("numina_cn_k12", "So we get\n\n> **58**"),
        ("math_dapo", "Final answer:\n\n> **58**"),
        ("math_dapo", "Answer: > **58**"),
        ("math_dapo", "> ✅ Final Answer: **58**"),
        ("openai/gsm8k", "####\n> 58"),
    ],
)
def test_an_answer_may_stand_in_a_block_quote(source, response):
    assert is_right(source, response, "58") and not is_right(source, response, "57")


@pytest.mark.parametrize("source", [*MARKED, "searchR1_nq"])
@pytest.mark.parametrize(
    ("response", "right"),
    [
        ("<think>Perhaps\n{}\n</think> I cannot tell.", False),
        ("Perhaps\n{}\n</think> I cannot tell.", False),
        ("<think>Perhaps\n{}\nor", False),
        ("[THINK]{}\n[/THINK]No idea.", False),
        ("<|channel|>analysis<|message|>{}\n<|end|><|start|>assistant<|channel|>final<|message|>No idea.", False),
        ("<|content_thinking|>{}\n<|end_message|>No idea.<|end_message|>", False),
        ("<|content_thinking|>Perhaps 3.<|end_message|>{}\n<|end_message|>", True),
        ("<think>Perhaps 3.</think>{}", True),
    ],
)
def test_only_what_follows_the_reasoning_is_the_answer(source, response, right):
    answer = MARKED.get(source, "<answer>{}</answer>").format(7)
    assert is_right(source, response.format(answer), "7") == right


COSTLY = {
    "tower": "9^{9^{9^9}}",
    "factorial": "((99!)!)!",
    "exponent": "1e999999999",
    "inexact tower": r"\pi^{e^{e^{e^{9}}}}",
    "sine": r"\sin(9^{9999}i)",
    "binomial": r"\binom{10^{99}}{10^{98}}",
    "zero": "0^{0.5^{-99999}}",
    "brackets": "(" * 490 + "1" + ")" * 490,
    "signs": r"\{\pm" * 60 + "1" + r"\}" * 60,
    "relations": "=".join("(x=" * 40 + digit + ")" * 40 for digit in "12"),
    "digits": "9" * 200_000,
    "braces": "{" * 200_000,
    "spaces": " " * 200_000 + "x",
    "stars": "1" + "*" * 200_000 + "x",
    "markers": "answer: #### \\boxed{" * 20_000,
    "hashes": "#" * 200_000,
    "empty markers": "answer:* " * 20_000,
}


@pytest.mark.parametrize("name", COSTLY)
@pytest.mark.parametrize("source", ["openai/gsm8k", "lighteval/MATH", "math_dapo", "numina_cn_k12"])
def test_an_answer_that_would_take_for_ever_is_wrong(source, name):
    for response in (f"#### {COSTLY[name]}", f"Answer: {COSTLY[name]}", f"\\boxed{{{COSTLY[name]}}}"):
        result = compute_score(source, response, "7")
        assert (result["acc"] if source == "math_dapo" else result) == 0


def test_an_answer_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch() or 7"
    assert compute_score("lighteval/MATH", f"\\boxed{{{code}}}", "7") == 0
    assert not list(tmp_path.iterdir())
