"""Decides whether two answers are the same."""

import logging
import re
import reprlib
from collections.abc import Sequence
from itertools import pairwise

from verl_lite.reward.answers.money import currencies_agree
from verl_lite.reward.answers.parser import Node, UnreadableError, negative, number, parse
from verl_lite.reward.answers.tokens import join_thousands, tokenize
from verl_lite.reward.answers.values import equal, mp, sample, variables
from verl_lite.reward.answers.words import units_agree
from verl_lite.reward.answers.worked_out import is_worked_out

MAX_CHARACTERS = 1000
INFINITY = Node("symbol", label="\\infty")
MIRRORED = {">": "<", ">=": "<="}
STORED_FLOAT = re.compile(r"-?\d+\.0*[1-9]\d{12,}")  # Such as 1/3, after a program has rounded it.
CHOICE = re.compile(r"(?:\\\w+\{)?\s*\(([A-E])\)(?:\s|\\ )*\}?(?:\s|\\ )*([\d\\$-].*)")

logger = logging.getLogger("verl_lite")
_reported: set[str] = set()


def same_answer(answer: str, truth: str) -> bool:
    r"""Whether the whole of `answer` has the value of `truth`. What has no value here must be spelled the same.

    Where the truth is worked out, the answer must be too, or a model would be paid for restating the question.

    >>> same_answer("x = 0.5", r"\dfrac12"), same_answer("31_7", "31_5")
    (True, False)
    """
    if max(len(answer), len(truth)) <= MAX_CHARACTERS:
        if not currencies_agree(answer, truth):
            return False
        if not (spelling := _spelling(answer)) or spelling == _spelling(truth):
            return bool(spelling)
        if (choice := CHOICE.fullmatch(answer)) or (choice := CHOICE.fullmatch(truth)):
            return _same_choice(choice, answer, truth)
    elif answer.split() == truth.split():
        return True
    role, text = "ground truth", truth
    try:
        expected = read(truth)
        role, text = "answer", answer
        given = read(answer)
        if STORED_FLOAT.fullmatch(truth) and not STORED_FLOAT.search(answer) and given.kind in ("/", "*", "^"):
            is_a_value = not variables(given) and is_worked_out(given)
            return is_a_value and mp.almosteq(mp.convert(sample(given)[0]), mp.mpf(truth), 1e-14, 0)
        return _same(given, expected) and (is_worked_out(given) or not is_worked_out(expected))
    except (UnreadableError, RecursionError) as error:
        _report_once(role, text, str(error) if isinstance(error, UnreadableError) else "it is nested too deeply")
        return False


def read(text: str) -> Node:
    if len(text) > MAX_CHARACTERS:
        raise UnreadableError(f"it is longer than {MAX_CHARACTERS} characters")
    return parse(tokenize(join_thousands(text)))


def is_number(text: str) -> bool:
    try:
        node = _without_unit(read(text))[0]
        return node.kind == "ratio" or (not variables(node) and bool(sample(node)))
    except UnreadableError:
        return False


def _report_once(role: str, text: str, reason: str) -> None:
    if role not in _reported:
        _reported.add(role)
        logger.warning(
            f"The {role} {reprlib.repr(text)} was compared by its spelling and not by value, because {reason}. "
            "This process reports no further ones."
        )


def _spelling(text: str) -> str:
    """Spaces count only between digits, and braces only around several tokens."""
    spaced = re.sub(r"(?<!\\)\{ (\S+) \}", r"\1", " ".join(token.text for token in tokenize(text)))
    return re.sub(r"(?<![\d.]) | (?![\d.])", "", spaced)


def _same_choice(choice: re.Match[str], answer: str, truth: str) -> bool:
    """`(C) 12` is the same as `C`, as `12`, and as another spelling of both."""
    letter, value = choice.groups()
    if choice.string is not answer:
        return _spelling(answer).strip("()") == letter or same_answer(answer, value)
    if both := CHOICE.fullmatch(truth):
        return both[1] == letter and same_answer(value, both[2])
    return _spelling(truth).strip("()") == letter or same_answer(value, truth)


def _same(answer: Node, truth: Node) -> bool:
    if answer == truth:
        return True
    kinds = {answer.kind, truth.kind}
    if kinds & {"list", "set"}:
        return _same_collection(answer, truth)
    if kinds == {"relation"} and _same_relation(answer, truth):
        return True
    if "relation" in kinds:
        names = [_subject(node) for node in (answer, truth) if node.kind == "relation"]
        ours, theirs = _stated_value(answer, any_subject=len(names) == 1), _stated_value(truth, any_subject=False)
        return ours is not None and theirs is not None and _same_names(names[0], names[-1]) and _same(ours, theirs)
    if "quantity" in kinds:
        return _same_quantity(answer, truth)
    if kinds == {"words"}:
        return answer.label == truth.label
    if "tuple" in kinds or kinds == {"ratio"}:  # 4:30 may be a time, so it is not 2:15.
        return len(kinds) == 1 and answer.label == truth.label and _same_in_order(answer.parts, truth.parts)
    if any(node.kind == "ratio" and len(node.parts) > 2 for node in (answer, truth)):
        return False
    samples = (sample(node._replace(kind="/") if node.kind == "ratio" else node) for node in (answer, truth))
    verdicts = [equal(a, b) for a, b in zip(*samples, strict=True) if a is not None and b is not None]
    return bool(verdicts) and all(verdicts)


def _same_in_order(answers: Sequence[Node], truths: Sequence[Node]) -> bool:
    return len(answers) == len(truths) and all(map(_same, answers, truths))


def _same_collection(answer: Node, truth: Node) -> bool:
    """Solutions may come in any order. Names may be a ranking, and `x = 1, y = 2` is the pair (1, 2)."""
    sides = (answer, truth)
    if any(node.kind == "relation" and node.parts[-1].kind in ("list", "set") for node in sides):
        ours, theirs = _stated_value(answer, any_subject=False), _stated_value(truth, any_subject=False)
        return ours is not None and theirs is not None and _same(ours, theirs)
    answers, truths = (list(node.parts) if node.kind in ("list", "set") else [node] for node in sides)
    assigned = [len(_without_subscripts(_subjects(items))) > 1 for items in (answers, truths)]
    if assigned[0] != assigned[1]:
        named, other = (answers, truth) if assigned[0] else (truths, answer)
        named.sort(key=lambda item: sorted(_subjects([item])))
        return (other.kind == "list" or other.label == "()") and _same_in_order(named, other.parts)
    if truth.kind == "list" and all(item.kind in ("words", "symbol") for item in truths):
        return _same_in_order(answers, truths)
    if len(answers) != len(truths):
        return False
    for item in answers:
        if (match := next((other for other in truths if _same(item, other)), None)) is None:
            return False
        truths.remove(match)
    return True


def _same_names(first: set[str], second: set[str]) -> bool:
    """The solutions for `x` may be numbered `x_1` and `x_2`."""
    return first in (second, _without_subscripts(second)) or second == _without_subscripts(first)


def _without_subscripts(names: set[str]) -> set[str]:
    return {name.partition("_")[0] for name in names}


def _subjects(items: list[Node]) -> set[str]:
    return {name for item in items if item.kind == "relation" for name in _subject(item)}


def _subject(relation: Node) -> set[str]:
    return next(filter(None, map(variables, relation.parts)), set())


def _without_unit(node: Node) -> tuple[Node, frozenset[str]]:
    return (node.parts[0], node.label) if node.kind == "quantity" else (node, frozenset())


def _same_quantity(answer: Node, truth: Node) -> bool:
    (ours, our_unit), (theirs, their_unit) = _without_unit(answer), _without_unit(truth)
    if units_agree(our_unit, their_unit) and _same(ours, theirs):
        return True
    # 40% is both the 40 of "what percent" and the number 0.4.
    if their_unit == {"%"} and not our_unit:
        return _same(ours, Node("/", (theirs, number(100))))
    if our_unit == {"%"} and not their_unit:
        is_a_step = not is_worked_out(ours)  # As in `220 * 10% = 22`.
        return _same(Node("/", (ours, number(100))), theirs) and (is_a_step or _may_be_a_share(theirs))
    return False


def _may_be_a_share(truth: Node) -> bool:
    """A truth of 18 counts something, so 1800% is not it."""
    return all(value is None or abs(value) <= 1 for value in sample(truth))


def _same_relation(answer: Node, truth: Node) -> bool:
    """Both may be rearranged: in each step of the chain, one's left minus right is a multiple of the other's."""
    ours, theirs = _ascending(answer), _ascending(truth)
    if ours.label != theirs.label:
        return False
    if _same_in_order(ours.parts, theirs.parts):
        return True
    if any(side.kind in ("tuple", "list", "set", "ratio", "quantity", "words") for side in ours.parts + theirs.parts):
        return False
    for relation, *steps in zip(ours.label, pairwise(ours.parts), pairwise(theirs.parts), strict=True):
        differences = [Node("+", (left, negative(right))) for left, right in steps]
        if not all(map(variables, differences)):
            return False
        ratios = [ratio for ratio in sample(Node("/", tuple(differences))) if ratio is not None]
        if len(ratios) < 2 or not ratios[0] or not all(equal(ratio, ratios[0]) for ratio in ratios):
            return False
        if "<" in relation and mp.re(ratios[0]) <= 0:
            return False
    return True


def _ascending(relation: Node) -> Node:
    if all(sign in MIRRORED for sign in relation.label):
        return Node("relation", relation.parts[::-1], tuple(MIRRORED[sign] for sign in reversed(relation.label)))
    return relation


def _stated_value(node: Node, any_subject: bool) -> Node | None:
    """The 5 of `x = 5`, or the interval of `1 < x <= 2`. With `any_subject`, also the 5 of `m + n = 5`."""
    if node.kind != "relation":
        return node
    if set(node.label) != {"="}:
        return _interval(_ascending(node))
    *earlier, value = node.parts
    is_asked_for = any_subject and len(variables(earlier[0])) > 1  # With one, `2x = 10` is still to be solved.
    if _is_name(earlier[0]) or (is_asked_for and not variables(value) and value != number(0)):
        earlier = [side for side in earlier[1:] if not variables(side)]
    return value if all(_same(side, value) for side in earlier) else None


def _is_name(node: Node) -> bool:
    """Such as `x`, `f(x)`, `(x, y)` or `|AB|`."""
    if node.kind in ("*", "/", "abs", "ratio", "tuple", "words"):
        return all(map(_is_name, node.parts))
    return node.kind == "symbol"


def _interval(relation: Node) -> Node | None:
    sides, signs = relation.parts, relation.label
    if len(sides) == 2 and variables(sides[0]):
        sides, signs = (negative(INFINITY), *sides), ("<", *signs)
    elif len(sides) == 2:
        sides, signs = (*sides, INFINITY), (*signs, "<")
    if len(sides) != 3 or not _is_name(sides[1]) or not set(signs) <= {"<", "<="}:
        return None
    return Node("tuple", (sides[0], sides[2]), ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]"))
