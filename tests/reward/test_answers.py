import logging
from fractions import Fraction
from itertools import combinations, permutations

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from verl_lite.reward.answers import comparison
from verl_lite.reward.answers.comparison import same_answer
from verl_lite.reward.scorers import compute_score

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

# The spellings on a line are one answer.
SAME = r"""
\frac{1}{2} ; \dfrac12 ; \tfrac 1 2 ; \frac1{2} ; 1/2 ; 0.5 ; .50 ; ½ ; \\frac{1}{2} ; 50\%
0.75 ; 6/8 ; \frac{75}{100} ; 7.5 \times 10^{-1}
1000 ; 1,000 ; 1{,}000 ; 1,\!000 ; 1\,000 ; 1 000 ; 10^3 ; 1e3 ; 10**3 ; \$1,000.00 ; 1 \text{ thousand} ; 10³
-\frac{3}{2} ; \frac{-3}{2} ; -1\frac{1}{2} ; -1 1/2 ; -1.5 ; \left(-\frac32\right)
0.1\overline{6} ; \frac{1}{6}
0.\overline{36} ; 4/11
1e-05 ; 0.00001 ; 1 \times 10^{-5}
40\% ; 40 ; 40% ; 40 \text{ percent}
90^\circ ; 90^{\circ} ; 90° ; 90 ; 90 \text{ degrees}
5\text{ cm}^2 ; 5 ; 5 \text{ square centimeters} ; 5cm^2 ; 5\,\mathrm{cm}^{2} ; 5 \mbox{ sq. cm}
12 \text{ ways} ; 12 different ways ; \textbf{12} ; \mathbf{12} ; \text{12} ; 12. ; **12** ; 12\text{.} ; n = 12
2\sqrt{2} ; \sqrt8 ; \frac{4}{\sqrt 2} ; 2^{3/2} ; 2√2 ; sqrt(8) ; 2\sqrt2 \approx 2.83
\sqrt{3+2\sqrt2} ; 1+\sqrt{2}
\frac{\pi}{2} ; \frac12\pi ; pi/2 ; 0.5π
0 ; -0
2^{2024}-1 ; -1+4^{1012}
9^{9^{9^9}} ; 9^{9^{9^{9}}} ; (9)^{9^{9^9}}
6+9i ; 9i + 6 ; 3(2+3\mathrm{i})
(x+1)^2 ; x^2+2x+1 ; 1 + x^{2} + 2 \cdot x ; f(x) = (1+x)(x+1)
xy ; yx ; x \cdot y
2ab^2 ; 2b^2a ; 2 a b^2
abc + 1 ; 1 + cba
\frac{1}{x}+\frac{1}{y} ; \frac{x+y}{xy}
\sin 2x ; 2\sin x\cos x
\sqrt{xy} ; \sqrt{x}\sqrt{y}
\cot x ; \frac{\cos x}{\sin x}
y = 2x+3 ; 2x - y + 3 = 0 ; 2y=4x+6
(1, 2) ; \left( 1,2 \right) ; (1.0, \frac42) ; x=1, y=2 ; y=2, x=1 ; \begin{pmatrix} 1 \\ 2 \end{pmatrix}
(2,500) ; (2, 500.0) ; (x, y) = (2, 500)
(-\infty, 3] ; x \le 3 ; 3 \geq x ; x \in (-\infty,3] ; (-∞, 3]
(0,1) \cup (2,+\infty) ; (2,\infty)\cup(0,1) ; 0<x<1 \text{ or } x>2
\{1, 2\} ; \{2,1\} ; 2, 1 ; 1 \text{ and } 2 ; x=1 \text{ or } x=2 ; x_1=2, x_2=1 ; x = 1, 2
1 \pm \sqrt{2} ; 1-\sqrt2, 1+\sqrt2 ; x = 1 ± √2
\emptyset ; \varnothing ; \{\}
\begin{pmatrix} 1 & 1/2 \\ 0 & 1 \end{pmatrix} ; \begin{bmatrix}1&0.5\\0&1\\\end{bmatrix}
31_5 ; 31_{5}
\text{east} ; east ; \text{East} ; \textbf{east}.
\text{(C)} ; C ; (C) ; \textbf{(C)}\ 12
3:4 ; 3 : 4 ; \frac34
4:30 \text{ p.m.} ; 4:30 PM
\triangle ABC ; \triangle{ABC}
\mathbb{R} ; \mathbb R ; (-\infty, \infty)
72 ; \angle A = 72^\circ ; 72^{\text{nd}}
7 ; \overline{AB} = 7
\{1,2,5,6\} ; \{1,5\}\cup\{2,6\} ; \{6,1,2\} \cup \{2,5\} \cup \emptyset
(0,1) \cup \{2,3\} ; \{3\} \cup (0,1) \cup \{2\}
\$5 ; 5 ; 5 \text{ dollars} ; \$5.00 ; \$5 \text{ dollars}
\$5 ; \$5 \text{ per hour} ; 5 \text{ per hour}
\$5 ; \$5 \text{ in total} ; 5 \text{ in total}
£2 \text{ million} ; 2 \text{ million pounds} ; 2000000
5¢ ; 5 \text{ cents} ; 5
150\% ; 150
"""
# The first on a line is a value. The others are calculations that give it.
RESTATED = r"""
97406784 ; 123456 \times 789 ; 789 \cdot 123456 ; (123456)(789) ; 97406000 + 784 ; 97406785 - 1 ; 123456x \cdot 789/x
123456 ; 97406784/789 ; \frac{97406784}{789} ; 97406784 : 789 ; 987648 \div 8 ; \sqrt{15241383936} ; n = 123455 + 1
123000 ; 123 \times 1000 ; \frac{246 \cdot 500}{1} ; (120 + 3) \text{ thousand}
\frac{1}{2} ; 2^{-1} ; \sin 30^\circ ; \frac13 + \frac16 ; \frac23 \cdot \frac34 ; \frac{2/3}{4/3} ; (20+30)\%
-\frac{3}{2} ; \sqrt[3]{-27/8}
\frac{\pi}{2} ; \arcsin 1 ; \cos^{-1}(0) ; \pi - \frac{\pi}{2}
0 ; \sin\pi ; \sqrt2\sqrt3-\sqrt6 ; e^{i\pi}+1
3 ; \log_2 8 ; \log_28 ; \ln e^3 ; \lfloor\pi\rfloor ; |-3| ; \binom{3}{1} ; 3!/2 ; \lfloor\sqrt[3]{27}\rfloor
72 ; 2^{3}3^{2} ; 8 \times 9 \text{ cm}
5\sqrt2 ; \sqrt8 + \sqrt{18} ; 10 \sin 45^\circ
25\pi ; \pi \cdot 5^2 ; 5\pi \cdot 5
1+3i ; (1+i)(2+i) ; (2+i) + (2i-1)
3+2\sqrt2 ; (1+\sqrt2)^2
(7, 2) ; (3+4, 2) ; x = 3+4, y = 2
x < 7 ; x < 3+4
7x ; (3+4)x
\textbf{(C)}\ 12 ; 3 \times 4
0.3333333333333333 ; \frac16 \cdot 2
"""
# No two spellings on a line are the same answer.
DIFFERENT = r"""
31_5 ; 31_7 ; 31 ; 16 ; 13_5 ; 315
1A_{16} ; A_{16} ; 1B_{16}
\frac13 ; 0.33 ; 0.333333 ; 0.3333333 ; 13 ; 3 ; 1
\pi ; 3.14 ; 3.14159265358979323846 ; 22/7
10^{500} ; 10^{500}+1 ; 10^{-500} ; 0 ; 10^{-501}
9^{9^{9^9}} ; 9^{9^{9^8}} ; \infty ; -\infty ; 1/0
23 ; 2 3 ; 2,3 ; 2.3 ; 2^3 ; 2_3 ; 2:3 ; 6 ; (2,3) ; 2³+1
40\% ; 0.4\% ; 4 ; 4000
5\text{ cm} ; 5\text{ m} ; 5\text{ cm}^2 ; 5\text{ million} ; 5\text{ or more} ; 5x ; 5i ; 5! ; \pm 5 ; -5 ; 5 ab
2 ; 2 abc ; 2axy ; 2\text{ and }3 ; x < 2 ; x \ne 2 ; 3 = 2 ; x = 3 = 2 ; 2\sqrt2
\text{east} ; \text{seat} ; \text{eas} ; \text{not east}
ABC ; ACB ; AB ; BA
\text{no} ; \text{on}
A, B, C ; C, B, A
\text{(A)} ; \text{(B)} ; \text{(C) } 5 ; \text{(D) } 5
(1,2) ; (2,1) ; [1,2] ; (1,2] ; [1,2) ; \{1,2\} ; (1,2,2) ; 12 ; 2
1, 2 ; 1, 2, 2 ; 1, 1, 2 ; 1 ; 1, 2, 3
x=1, y=2 ; x=2, y=1 ; 1+2 ; a=1, b=2
1,234 ; 234, 1 ; 1.234
x ; |x| ; y ; X ; x^2 ; x_1 ; x_2 ; -x
|x-5| ; 5-x ; x-5
x = 5 ; y = 5 ; x < 5 ; x \le 5 ; x > 5 ; 2x = 5
y = 2x+3 ; y = 2x-3 ; 3 ; y < 2x+3 ; y > 2x+3
x^2 - 1 = 0 ; 0 ; x = 1
4:30 \text{ p.m.} ; 4:30 \text{ a.m.} ; 2:15 ; 4
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ; \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} ; (1,2,3,4)
2e-1 ; 0.2
10 ; 2x = 10 ; x^2 = 10 ; x + 1 = 10
|x|+|y| ; |x+y| ; |xy| ; xy ; |x|+|z| ; |x+z|
x>1 \text{ and } x<3 ; x>1 \text{ or } x<3
\overline{AB} ; \overline{BA} ; \overline{12} ; 12
\$5 ; 5 \text{ cents} ; €5 ; £5 ; 5\% ; 5 \text{ cm}
\$5 ; 5¢
\{1,5\}\cup\{2,6\} ; \{1,5\} ; \{1,2,5\} ; \{1,2,5,6,7\}
"""


@pytest.mark.parametrize("line", SAME.strip().splitlines())
def test_spellings_of_one_answer_match(line):
    assert [pair for pair in permutations(line.split(" ; "), 2) if not same_answer(*pair)] == []


@pytest.mark.parametrize("line", DIFFERENT.strip().splitlines())
def test_different_answers_never_match(line):
    pairs = combinations(line.split(" ; "), 2)
    assert [(a, b) for a, b in pairs if same_answer(a, b) or same_answer(b, a)] == []


@pytest.mark.parametrize("line", RESTATED.strip().splitlines())
def test_a_calculation_is_no_answer_where_the_truth_is_worked_out(line):
    value, *calculations = line.split(" ; ")
    assert [one for one in calculations if same_answer(one, value)] == []
    if not value.startswith("0.3"):  # Only a truth counts as a rounded float.
        assert [one for one in calculations if not same_answer(value, one)] == []


def test_a_percentage_is_a_hundredth_only_of_a_truth_that_can_be_a_share():
    truths = {"1800%": "18", "1850%": "18.5", "100%": "1", "40%": "0.4", "18%": "18", "1.5": "150%"}
    assert [answer for answer in truths if not same_answer(answer, truths[answer])] == ["1800%", "1850%"]


def test_a_ground_truth_that_a_program_rounded_matches_its_exact_value():
    answers = [r"\frac13", "0.3333333333333333", "0.3333333333333334", "0.333", r"\frac{33333}{100000}"]
    assert [same_answer(answer, str(1 / 3)) for answer in answers] == [True, True, False, False, False]


def test_what_cannot_be_read_is_reported_once(caplog, monkeypatch):
    monkeypatch.setattr(comparison, "_reported", set())
    monkeypatch.setattr(comparison, "logger", logging.getLogger("answers"))
    for _ in range(2):
        assert not same_answer("1", r"\oint f")
        assert not same_answer("2^{2^{99}}", "1")
    truth, answer = caplog.messages
    assert "ground truth" in truth and "oint" in truth
    assert "too large" in answer


def test_a_fault_in_the_comparison_is_not_a_wrong_answer(monkeypatch):
    monkeypatch.setattr(comparison, "sample", None)
    with pytest.raises(TypeError):
        same_answer("1", "2")


def number_spellings(value):
    top, bottom, sign = abs(value.numerator), value.denominator, "-" * (value < 0)
    if bottom == 1:
        grouped = [f"{top:,}".replace(",", comma) for comma in (",", "{,}", ",\\!")]
        return [sign + text for text in (str(top), f"{top}.0", f"\\frac{{{2 * top}}}{{2}}", *grouped)]
    spellings = [f"{top}/{bottom}", f"\\frac{{{top}}}{{{bottom}}}", f"\\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    if top > bottom:
        spellings.append(f"{top // bottom}\\frac{{{top % bottom}}}{{{bottom}}}")
    if 1000 % bottom == 0:
        spellings.append(f"{top // bottom}.{top % bottom * 1000 // bottom:03}")
    return [sign + text for text in spellings]


def radical_spellings(value):
    factor, root = value
    return [f"{factor}\\sqrt{{{root}}}", f"\\sqrt{{{factor**2 * root}}}", f"\\frac{{{factor * root}}}{{\\sqrt {root}}}"]


def polynomial_spellings(roots):
    a, b = roots
    return [
        f"(x{a:+})(x{b:+})",
        f"\\left({b}+x\\right)(x{a:+})",
        f"x^2{a + b:+}x{a * b:+}",
        f"{a * b}{a + b:+}x+x^{{2}}",
    ]


def tuple_spellings(value):
    (opening, closing), items = value
    halves = ", ".join(f"\\frac{{{2 * item}}}{{2}}" for item in items)
    return [opening + ",".join(map(str, items)) + closing, f"\\left{opening} {halves} \\right{closing}"]


def set_spellings(items):
    return ["\\{" + ", ".join(map(str, order)) + "\\}" for order in (sorted(items), sorted(items, reverse=True))]


def word_spellings(word):
    return [word, f"\\text{{{word}}}", f"\\textbf{{{word.title()}}}"]


def base_spellings(value):
    return ["{}_{}".format(*value), "{}_{{{}}}".format(*value)]


small = st.integers(-3, 3)
numbers = st.builds(Fraction, st.integers(-(10**24), 10**24) | small, st.sampled_from([1, 1, 1, 2, 3, 7, 8, 125]))
# Values of one kind are equal exactly when they are the same answer. Small ranges make near misses common.
KINDS = {
    "number": (numbers, number_spellings),
    "radical": (st.tuples(st.integers(1, 6), st.sampled_from([2, 3, 5, 6])), radical_spellings),
    "polynomial": (st.lists(small, min_size=2, max_size=2).map(sorted), polynomial_spellings),
    "tuple": (st.tuples(st.sampled_from(["()", "[]", "(]"]), st.lists(small, min_size=2, max_size=3)), tuple_spellings),
    "set": (st.frozensets(small, min_size=1, max_size=4), set_spellings),
    "word": (st.permutations("east").map("".join), word_spellings),
    "base": (st.tuples(st.sampled_from([13, 31, 103, 130]), st.integers(4, 9)), base_spellings),
}
DECORATIONS = ["{}", " {} ", "${}$", "{}.", "x = {}", "\\displaystyle {}"]
RESPONSES = {
    "lighteval/MATH": ["First \\boxed{{0}}, then $\\boxed{{{}}}$."],
    "math_dapo": ["\\boxed{{0}}\n**Answer:** {}", "Answer: 0\nSo \\boxed{{{}}}", "Answer: **{}**"],
    "numina_cn_k12": ["\\boxed{{{}}}", "So the answer is {}"],
}


def is_accepted(data, answer, truth):
    source = data.draw(st.sampled_from(list(RESPONSES)))
    response = data.draw(st.sampled_from(RESPONSES[source]))
    result = compute_score(source, response.format(data.draw(st.sampled_from(DECORATIONS)).format(answer)), truth)
    return result["acc"] if source == "math_dapo" else result


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(data=st.data())
def test_an_answer_matches_itself_in_its_usual_spellings_and_no_other_answer(kind, data):
    values, spellings = KINDS[kind]
    value, other = data.draw(values), data.draw(values)
    truth, same, different = (data.draw(st.sampled_from(spellings(one))) for one in (value, value, other))
    assert is_accepted(data, same, truth)
    assert is_accepted(data, different, truth) == (value == other)


@seeded
@given(numbers, st.data())
def test_a_number_with_one_digit_changed_is_wrong(value, data):
    truth, answer = (data.draw(st.sampled_from(number_spellings(value))) for _ in range(2))
    place = data.draw(st.sampled_from([place for place, character in enumerate(answer) if character.isdigit()]))
    assume(value != 0)  # Zero over anything is zero.
    changed = answer[:place] + str((int(answer[place]) + data.draw(st.integers(1, 9))) % 10) + answer[place + 1 :]
    unit = data.draw(st.sampled_from(["", ".", " apples", "\\text{ cm}", " dollars."]))
    assert compute_score("openai/gsm8k", f"#### {answer}{unit}", truth) == 1
    assert compute_score("openai/gsm8k", f"#### {changed}{unit}", truth) == 0
    assert not is_accepted(data, changed + unit, truth)


PIECES = [
    r"0",
    r"1",
    r"2",
    r"-1",
    r".5",
    r"99",
    r"x",
    r"y",
    r"i",
    r"e",
    r"ab",
    r"cm",
    r"\pi",
    r"\infty",
    r"+",
    r"-",
    r"*",
    r"/",
    r"^",
    r"_",
    r"!",
    r"%",
    r"°",
    r",",
    r":",
    r"=",
    r"<",
    r">=",
    r"(",
    r")",
    r"[",
    r"]",
    r"{",
    r"}",
    r"\{",
    r"\}",
    r"|",
    r"&",
    r"\\",
    r"\pm",
    r"\cup",
    r"\frac",
    r"\sqrt",
    r"\binom",
    r"\sin",
    r"\cot",
    r"\arctan",
    r"\log",
    r"\ln",
    r"\exp",
    r"^{-1}",
    r"\lfloor",
    r"\rfloor",
    r"\text{",
    r"\overline",
    r"\approx",
    r"\begin{pmatrix}",
    r"\end{pmatrix}",
    r"\emptyset",
    r"(0)",
    r"{0}",
    r"(i)",
    r"(x)",
    r"٣",
    r"五",
]


@settings(seeded, max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map(" ".join) | st.text(max_size=8))
def test_no_text_raises_or_matches_two_different_answers(text):
    truths = ["0", "7", "x+1", "(1,2)", "1, 2", "y=x", r"\text{east}"]
    assert sum(same_answer(text, truth) for truth in truths) <= 1
