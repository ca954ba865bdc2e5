r"""Tells a value, such as `6/8` or `\sqrt{8}`, from a calculation that is left undone, such as `123 \times 789`."""

from fractions import Fraction
from itertools import combinations

from verl_lite.reward.answers.parser import MULTIPLE, Node, UnreadableError, number
from verl_lite.reward.answers.tokens import TRIGONOMETRIC
from verl_lite.reward.answers.values import equal, mp, sample, variables

CONTAINERS = ("list", "set", "tuple", "relation", "quantity")
LARGEST_DENOMINATOR = 10**30


def is_worked_out(node: Node) -> bool:
    r"""Whether no part of an answer is left to calculate.

    `3/4`, `1.5 \times 10^3` and `4/\sqrt2` are worked out. `3 + 4`, `36 ÷ 2`, `2^{10}` and `\sin 45°` are not.
    """
    if node.kind == "relation" and set(node.label) == {"="} and not any(map(variables, node.parts[1:])):
        return is_worked_out(node.parts[-1])  # The other sides of `9 * 2 = 18` only show the way.
    if node.kind == "ratio" and len(node.parts) == 2:
        return is_worked_out(node._replace(kind="/"))
    if node.kind in CONTAINERS:
        return all(map(is_worked_out, node.parts))
    if _is_rational(node):
        return _is_a_numeral_or_fraction(node)
    if variables(node):
        return all(map(is_worked_out, _constants_in(node)))
    return not _has_a_step_left(node) and all(map(is_worked_out, node.parts))


def _constants_in(node: Node) -> list[Node]:
    """Algebra may come in any form, so only its largest parts without a variable are looked at."""
    if not variables(node):
        return [node]
    return [constant for part in node.parts for constant in _constants_in(part)]


def _is_a_numeral_or_fraction(node: Node) -> bool:
    above, below = _factors(node)
    if len(above) > 1 or len(below) > 1 or any(factor.parts for factor in above + below):
        return False
    # `36/2` is a fraction that is not reduced, as `6/8` is. `97406784/789` is a long division.
    is_long = any(factor.kind == "number" and factor.label > 9 for factor in below)
    value = sample(node)[0]
    return not (is_long and isinstance(value, Fraction) and value.denominator == 1)


def _has_a_step_left(node: Node) -> bool:
    r"""For an irrational constant, as in `\sqrt8 + \sqrt{18}`, `2\pi \cdot 5` and `(1 + i)(2 + i)`."""
    if node.kind == "+":
        return any(_is_rational(Node("/", pair)) for pair in combinations(_terms(node), 2))
    if node.kind == "^":
        base, exponent = node.parts
        return base.kind == "+" and exponent.kind == "number" and exponent.label.denominator == 1
    if node.kind in ("*", "/"):
        above, below = _factors(node)
        sums = [factor for factor in above if factor.kind == "+"]
        return len(sums) > 1 or any(sum(map(_is_rational, side)) > 1 for side in (above, below))
    return node.kind in TRIGONOMETRIC


def _terms(node: Node) -> list[Node]:
    if node.kind != "+":
        return [node]
    return [term for part in node.parts for term in _terms(part)]


def _factors(node: Node) -> tuple[list[Node], list[Node]]:
    """The factors above and below the fraction bar, without signs, powers of ten and words such as "million"."""
    if node.kind == "*" and node.label == MULTIPLE:
        return _factors(node.parts[0])
    if node.label == "/":  # The parser reads `3/4` as 3 times this node, which is 1 over 4.
        up, down = _factors(node.parts[1])
        return down, up
    if node == number(-1) or _is_a_power_of_ten(node):
        return [], []
    if node.kind not in ("*", "/") or node.label == "÷":
        return [node], []
    above: list[Node] = []
    below: list[Node] = []
    for place, part in enumerate(node.parts):
        up, down = _factors(part)
        divides = node.kind == "/" and place == 1
        above += down if divides else up
        below += up if divides else down
    return above, below


def _is_a_power_of_ten(node: Node) -> bool:
    return node.kind == "^" and node.parts[0] == number(10) and is_worked_out(node.parts[1])


def _is_rational(node: Node) -> bool:
    try:
        first, *others = [value for value in sample(node) if value is not None]
    except UnreadableError:
        return False
    if not all(equal(first, other) for other in others):
        return False
    if isinstance(first, Fraction):
        return True
    nearest = Fraction(mp.nstr(mp.re(first), mp.dps)).limit_denominator(LARGEST_DENOMINATOR)
    return equal(first, nearest)
