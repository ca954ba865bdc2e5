"""The value of an expression: an exact fraction where there is one, and else a complex number of 150 digits."""

import functools
import math
import operator
import random
from fractions import Fraction
from typing import Any

import mpmath

from verl_lite.reward.answers.parser import Node, UnreadableError
from verl_lite.reward.answers.tokens import FUNCTIONS

mp = mpmath.MPContext()  # Our own, so that a reward function's use of mpmath is left alone.
mp.dps = 150
TOLERANCE = mp.mpf(10) ** -100
MAX_BITS = 40_000
MAX_ARGUMENT = 3000

# Expressions in variables are compared at several points. At each, a variable is a fixed random multiple of the scale.
# At some of the points, a bit of the name's letter decides the sign, so that |x| + |y| is not |x + y|.
SIGN_BITS = {Fraction(-3): 1, Fraction(-5): 2}
SCALES = (Fraction(1), Fraction(1, 7), Fraction(150), Fraction(-1), Fraction(-150), *SIGN_BITS)
CONSTANTS = {"\\pi": +mp.pi, "e": +mp.e, "i": mp.j}
ARITHMETIC = {"+": operator.add, "*": operator.mul, "words": operator.mul, "/": operator.truediv}

Value = Any  # A Fraction, or one of mpmath's numbers.


def variables(node: Node) -> set[str]:
    if node.kind == "symbol":
        return {node.label} - {*CONSTANTS, "\\infty"}
    return set().union(*map(variables, node.parts))


def equal(first: Value, second: Value) -> bool:
    if isinstance(first, Fraction) and isinstance(second, Fraction):
        return first == second
    first, second = mp.convert(first), mp.convert(second)
    return bool(abs(first - second) <= TOLERANCE * abs(first))


def sample(node: Node) -> list[Value | None]:
    """Its value at each point, with None where it has none. It is unreadable if it has none anywhere."""
    values = _sample(node)
    if all(isinstance(value, str) for value in values):
        raise UnreadableError(values[0])
    return [None if isinstance(value, str) else value for value in values]


@functools.lru_cache(maxsize=1024)
def _sample(node: Node) -> list[Value | str]:
    def attempt(scale: Fraction) -> Value | str:
        try:
            return _evaluate(node, scale)
        except ZeroDivisionError:
            return "it divides by zero"
        except UnreadableError as error:
            return str(error)

    return list(map(attempt, SCALES)) if variables(node) else [attempt(SCALES[0])] * len(SCALES)


def _evaluate(node: Node, scale: Fraction) -> Value:
    if node.kind == "number":
        return node.label
    if node.kind == "symbol":
        return CONSTANTS[node.label] if node.label in CONSTANTS else _variable(node.label, scale)
    values = [_evaluate(part, scale) for part in node.parts]
    if node.kind in ARITHMETIC:
        return functools.reduce(functools.partial(_combine, node.kind), values)
    if node.kind == "quantity" and node.label in ({"°"}, {"%"}):
        return _combine("*", values[0], mp.pi / 180 if "°" in node.label else Fraction(1, 100))
    if node.kind in ("^", "ln") and scale < 0 and _is_negative(values[0]) and not _is_whole(values[-1]):
        raise UnreadableError("it is not real")  # Rules such as √x √y = √(xy) hold only for positive variables.
    return _bounded(_power(*values) if node.kind == "^" else _apply(node.kind, values))


def _variable(name: str, scale: Fraction) -> Fraction:
    if name == "\\infty":
        scale = SCALES[0]
    sign = -1 if ord(name[-1]) & SIGN_BITS.get(scale, 0) else 1
    return sign * scale * Fraction(random.Random(f"{name} {scale}").randrange(20_000, 200_000), 65_537)


def _combine(kind: str, first: Value, second: Value) -> Value:
    if not (isinstance(first, Fraction) and isinstance(second, Fraction)):
        first, second = mp.convert(first), mp.convert(second)
        if kind == "+" and equal(first, -second):  # What is left would be rounding error.
            return Fraction(0)
    return _bounded(ARITHMETIC[kind](first, second))


def _power(base: Value, exponent: Value) -> Value:
    if base not in (0, 1, -1) or not _is_whole(exponent):
        _require_small(abs(mp.convert(exponent)) * max(_bits(base) - 1, 1), MAX_BITS)
    if _is_whole(exponent):
        return base ** int(exponent)
    if _is_negative(base) and isinstance(exponent, Fraction) and exponent.denominator % 2:  # The cube root of -8 is -2.
        return (-1) ** (exponent.numerator % 2) * mp.power(-base, exponent)
    return mp.power(base, exponent)


def _apply(name: str, values: list[Value]) -> Value:
    if name == "abs":
        return abs(values[0])
    if name in ("floor", "ceil") and isinstance(values[0], Fraction):
        return Fraction(getattr(math, name)(values[0]))
    if name not in (*FUNCTIONS, "floor", "ceil", "factorial", "binomial"):
        raise UnreadableError(f"a {name} has no single value")
    if name != "ln":
        _require_small(max(abs(mp.convert(value)) for value in values), MAX_ARGUMENT)
    if name in ("factorial", "binomial") and all(map(_is_whole, values)) and min(values) >= 0:
        return Fraction((math.comb if name == "binomial" else math.factorial)(*map(int, values)))
    if name in ("factorial", "binomial") and any(map(_is_negative, values)):
        raise UnreadableError(f"it is the {name} of a negative number")
    arguments = [mp.convert(value) for value in values]
    if name in ("floor", "ceil") and equal(nearest := mp.nint(arguments[0]), arguments[0]):
        return nearest
    result = getattr(mp, name.replace("arc", "a"))(*arguments)
    # The sine of π comes out as rounding error.
    return (
        Fraction(0)
        if name in ("sin", "cos", "tan", "cot") and abs(result / (arguments[0] or 1)) < TOLERANCE
        else result
    )


def _is_whole(value: Value) -> bool:
    return isinstance(value, Fraction) and value.denominator == 1


def _is_negative(value: Value) -> bool:
    return value.imag == 0 and value.real < 0


def _bits(value: Value) -> float:
    if isinstance(value, Fraction):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return abs(mp.mag(value)) if value else 0


def _bounded(value: Value) -> Value:
    _require_small(_bits(value), MAX_BITS)
    return value


def _require_small(size: Value, limit: int) -> None:
    if not size <= limit:
        raise UnreadableError("it is too large to compute")
