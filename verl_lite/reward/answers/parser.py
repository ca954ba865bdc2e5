"""Parses an answer's tokens into a tree. Every token is accounted for, or the answer is unreadable."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from verl_lite.reward.answers.tokens import FUNCTIONS, NUMERAL, Token
from verl_lite.reward.answers.words import CHANGES_THE_VALUE, MULTIPLES, unit_names

RELATIONS = ("=", "\\in", "<", "<=", ">", ">=", "\\ne")
CALLS = tuple(f"\\{name}" for name in FUNCTIONS)
FENCES = {"|": ("|", "abs"), "\\lfloor": ("\\rfloor", "floor"), "\\lceil": ("\\rceil", "ceil")}
SYMBOL = re.compile(r"\\(pi|infty|alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|omega|ell)|[^\W\d_]+")
OPENINGS = ("(", "{", "\\frac", "\\sqrt", "\\binom", "\\lfloor", "\\lceil", "\\begin{matrix}", *CALLS)
MULTIPLE = "multiple"  # The label of the product that `5 million` stands for.


class UnreadableError(Exception):
    """The text is not mathematics that has a value here."""


class Node(NamedTuple):
    """`2x` is Node("*", (Node("number", label=2), Node("symbol", label="x")))."""

    kind: str
    parts: tuple["Node", ...] = ()
    label: Any = None


def number(value: Fraction | int | str) -> Node:
    return Node("number", label=Fraction(value))


def negative(node: Node) -> Node:
    return Node("*", (number(-1), node))


def parse(tokens: list[Token]) -> Node:
    r"""An answer with `\pm` is the list of both readings."""
    first = _Parser(tokens, {"\\pm": "+", "\\mp": "-"}).parse_all()
    second = _Parser(tokens, {"\\pm": "-", "\\mp": "+"}).parse_all()
    if first == second:
        return first
    items, others = (node.parts if node.kind in ("list", "set") else (node,) for node in (first, second))
    return Node("list", items + tuple(item for item in others if item not in items))


def _joined(kind: str, parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Node(kind, tuple(parts))


def _union(parts: list[Node]) -> Node:
    """The members of the sets, each once, and the intervals."""
    members = [member for part in parts for member in (part.parts if part.kind == "set" else [part])]
    kind = "set" if all(part.kind == "set" for part in parts) else "list"
    return Node(kind, tuple(dict.fromkeys(members)))


def _holds_relation(node: Node) -> bool:
    return node.kind == "relation" or any(map(_holds_relation, node.parts))


class _Parser:
    """Recursive descent, with a method for each level from the loosest to the tightest."""

    def __init__(self, tokens: list[Token], signs: dict[str, str]) -> None:
        self._tokens = [Token(signs.get(text, text), is_word) for text, is_word in tokens]

    def parse_all(self) -> Node:
        node = _joined("list", self._items())
        self._expect("")
        return node

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[ahead].text if ahead < len(self._tokens) else ""

    def _take(self) -> str:
        return self._tokens.pop(0).text if self._tokens else ""

    def _accept(self, *texts: str) -> str | None:
        return self._take() if self._peek() in texts else None

    def _accept_pattern(self, pattern: str) -> re.Match[str] | None:
        """Take the tokens that match, written with a space after each."""
        if found := re.match(pattern, "".join(f"{token.text} " for token in self._tokens[:8])):
            del self._tokens[: found[0].count(" ")]
        return found

    def _expect(self, *texts: str) -> str:
        if (text := self._accept(*texts)) is None:
            raise self._unexpected()
        return text

    def _unexpected(self) -> UnreadableError:
        return UnreadableError(f"{self._peek()!r} is not understood there" if self._tokens else "it ends too early")

    def _at_word(self) -> bool:
        return bool(self._tokens) and self._tokens[0].is_word

    def _items(self) -> list[Node]:
        items = [self._relation()]
        while self._accept(","):
            items.append(self._relation())
        return items

    def _relation(self) -> Node:
        sides, operators = [self._words() or self._union_or_ratio()], []
        while operator := self._accept(*RELATIONS):
            operators.append("=" if operator == "\\in" else operator)
            sides.append(self._words() or self._union_or_ratio())
        if self._accept("\\approx"):
            rounded = self._with_unit(self._sum())
            if sides[-1].kind in ("symbol", "words"):  # After an exact value, the rounded one is only a remark.
                sides, operators = [*sides, rounded], [*operators, "="]
        if operators and any(map(_holds_relation, sides)):
            raise UnreadableError("it has one relation inside another")
        return Node("relation", tuple(sides), tuple(operators)) if operators else sides[0]

    def _words(self) -> Node | None:
        """Letters alone may be a word, whose order matters, or a product. The node keeps both readings."""
        count = next(ahead for ahead in range(len(self._tokens) + 1) if not self._peek(ahead).isalpha())
        letters = "".join(map(self._peek, range(count)))
        if len(letters) < 2 or set(letters) <= set("xyz") or self._peek(count) not in ("", ",", ")", "\\}", "="):
            return None
        del self._tokens[:count]
        return Node("words", tuple(Node("symbol", label=letter) for letter in letters), letters.casefold())

    def _union_or_ratio(self) -> Node:
        parts, separator = [self._sum()], self._peek()
        while separator in (":", "\\cup") and self._accept(separator):
            parts.append(self._sum())
        if separator == "\\cup":
            return self._with_unit(_union(parts))
        return self._with_unit(_joined("ratio", parts))

    def _with_unit(self, node: Node) -> Node:
        while self._peek().lower() in MULTIPLES:
            node = Node("*", (node, number(MULTIPLES[self._take().lower()])), MULTIPLE)
        words: list[str] = []
        while self._at_word() or self._peek() in ("%", "°") or (words and self._peek().isalpha()):
            words.append(self._take())
            if power := self._accept_pattern(r"\^ (?:([23]) |\{ ([23]) \} )"):
                words.append(power[1] or power[2])
            while self._peek() in (".", "/", "-", "'") and self._peek(1).isalpha():
                self._take()
        if not words:
            return node
        if (
            CHANGES_THE_VALUE.search(" ".join(words))
            or words[0] in ("squared", "cubed")
            or MULTIPLES.keys() & set(map(str.lower, words))
        ):
            raise UnreadableError(f"{' '.join(words)!r} is not a unit")
        return Node("quantity", (node,), unit_names(words))

    def _sum(self) -> Node:
        terms = [self._product()]
        while self._peek() in ("+", "-"):
            terms.append(self._product())
        return _joined("+", terms)

    def _product(self) -> Node:
        factors = [self._signed()]
        while True:
            if self._accept("*"):
                factors.append(self._signed())
            elif operator := self._accept("/", "÷"):
                factors.append(Node("/", (number(1), self._signed()), operator))
            elif self._at_factor():
                factors.append(self._power())
            else:
                return _joined("*", factors)

    def _at_factor(self) -> bool:
        """Whether a factor follows with no sign between. A numeral never does, so `2 3` is not 6."""
        if self._peek() == "{" and re.fullmatch(NUMERAL, self._peek(1)):
            return False
        return self._peek() in OPENINGS or (bool(SYMBOL.fullmatch(self._peek())) and not self._at_word())

    def _signed(self) -> Node:
        sign = self._accept("+", "-")
        return negative(self._power()) if sign == "-" else self._power()

    def _power(self) -> Node:
        node = self._atom()
        if self._accept("!"):
            node = Node("factorial", (node,))
        return Node("^", (node, self._signed())) if self._accept("^") else node

    def _atom(self) -> Node:
        text = self._peek()
        if SYMBOL.fullmatch(text) or (text[:1].isdigit() and self._peek(1) == "_"):
            return self._symbol()
        if re.fullmatch(NUMERAL, text):
            return self._number()
        if text in ("(", "[", "{", "\\{"):
            return self._brackets()
        if text in CALLS:
            return self._call()
        if self._accept("\\frac", "\\binom"):
            return Node("/" if text == "\\frac" else "binomial", (self._argument(), self._argument()))
        if self._accept("\\sqrt"):
            index = self._enclosed("]") if self._accept("[") else number(2)
            return Node("^", (self._atom(), Node("/", (number(1), index))))
        if self._accept(*FENCES):
            closing, kind = FENCES[text]
            return Node(kind, (self._enclosed(closing),))
        if self._accept("\\emptyset"):
            return Node("set")
        self._expect("\\begin{matrix}")
        return self._matrix()

    def _enclosed(self, closing: str) -> Node:
        node = self._sum()
        self._expect(closing)
        return node

    def _argument(self) -> Node:
        r"""Without braces it is one character, as in `\frac12`."""
        if self._peek().isdigit():
            text = self._take()
            self._tokens[:0] = [Token(text[1:])] if text[1:] else []
            return number(text[0])
        return self._atom()

    def _symbol(self) -> Node:
        """A numeral with a base, such as `31_5`, is a symbol too: it equals only the same digits in the same base."""
        name = self._take()
        if name.isalpha() and not name.isupper():
            name, self._tokens[:0] = name[0], map(Token, name[1:])
        if self._accept("_"):
            subscript = self._accept_pattern(r"\{ ((?:[\w+-]+ )+)\} |(\w+ )")
            if subscript is None:
                raise self._unexpected()
            name += "_" + (subscript[1] or subscript[2]).strip()
        return Node("symbol", label=name)

    def _number(self) -> Node:
        text = self._take()
        if found := self._accept_pattern(r"(\. )?\\(?:overline|bar) (?:\{ ([0-9]+) \} |([0-9]) )"):
            if ("." in text) == bool(found[1]):
                raise UnreadableError("only decimals repeat")
            period, places = found[2] or found[3], len(text.partition(".")[2])
            return number(Fraction(text) + Fraction(int(period), (10 ** len(period) - 1) * 10**places))
        mixed = r"\\frac \{ ([0-9]+) \} \{ ([0-9]+) \} |\\frac ([0-9])([0-9]) |([0-9]+) / ([0-9]+) "
        if text.isdigit() and (found := self._accept_pattern(mixed)):
            numerator, denominator = (int(part) for part in found.groups() if part)
            if numerator >= denominator:
                raise UnreadableError("it may be a mixed number or a product")
            return number(int(text) + Fraction(numerator, denominator))
        return number(text)

    def _brackets(self) -> Node:
        opening = self._take()
        if opening == "\\{":
            items = [] if self._peek() == "\\}" else self._items()
            self._expect("\\}")
            return Node("set", tuple(items))
        items = self._items()
        if opening == "{":
            self._expect("}")
            return _joined("list", items)
        brackets = opening + self._expect(")", "]")
        return items[0] if len(items) == 1 and brackets in ("()", "[]") else Node("tuple", tuple(items), brackets)

    def _call(self) -> Node:
        name = self._take().removeprefix("\\")
        base = self._argument() if name == "log" and self._accept("_") else number(10)
        power = self._argument() if self._accept("^") else number(1)
        if power == negative(number(1)):
            name, power = f"arc{name}", number(1)
        if self._peek() in ("(", "{"):
            argument = self._atom()
        else:
            factors = [self._power()]
            while self._at_factor() and self._peek() not in CALLS:
                factors.append(self._power())
            argument = _joined("*", factors)
            if self._accept("°"):
                argument = Node("quantity", (argument,), unit_names("°"))
        value = Node("/", (Node("ln", (argument,)), Node("ln", (base,)))) if name == "log" else Node(name, (argument,))
        return Node("^", (value, power))

    def _matrix(self) -> Node:
        rows: list[list[Node]] = [[]]
        while not self._accept("\\end{matrix}"):
            rows[-1].append(self._sum())
            if self._peek() != "\\end{matrix}" and self._expect("&", "\\\\") == "\\\\":
                rows.append([])
        # A column is the same as the tuple of its entries.
        entries = (row[0] if len(row) == 1 else Node("tuple", tuple(row), "row") for row in rows if row)
        return Node("tuple", tuple(entries), "()")
