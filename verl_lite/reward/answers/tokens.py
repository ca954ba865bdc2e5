"""Cuts an answer into tokens, and gives one spelling to what differs only in typesetting."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from verl_lite.reward.answers.words import MULTIPLES, measure

TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh")
FUNCTIONS = (*TRIGONOMETRIC, "exp", "ln", "log")
NUMERAL = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"

# Each group starts with the token that stands for its spellings.
_SYNONYMS = r"""
    \frac \dfrac \tfrac \cfrac ; \binom \dbinom \tbinom ; \sqrt sqrt √ ; \pi pi π ; \theta θ ; \emptyset \varnothing ∅ ;
    \infty ∞ inf infinity ; * \cdot \times \ast × · ⋅ ; ÷ \div ; - − – ; \pm ± ; \mp ∓ ; \cup ∪ ; \in ∈ ; \approx ≈ ;
    <= \le \leq \leqslant ≤ ; >= \ge \geq \geqslant ≥ ; < \lt ; > \gt ; \ne \neq ≠ ; % \% ; ° \degree ; \{ \lbrace ;
    \} \rbrace ; | \vert \lvert \rvert \mid ; ( \langle ; ) \rangle ; , and or 、 或 ; \ldots \dots \cdots ;
    \phi \varphi
"""  # noqa: RUF001
SYNONYMS = {name: group.split()[0] for group in _SYNONYMS.split(";") for name in group.split()}
SYNONYMS |= {name: f"\\{name}" for name in FUNCTIONS if name != "sec"} | {";": ","}

TYPESETTING = (
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|boxed|fbox|underline|operatorname|mathbf|mathit"
    r"|boldsymbol|bm|bf|rm)(?![a-zA-Z])|\\[ ,;:!()\[\]$]|[$€£¥~`\"]|\*\*"
)
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|mbox|mathrm)(?![a-zA-Z])"
TOKEN = re.compile(
    rf"""{TYPESETTING} | {TEXT_COMMAND}\s*\{{(?P<text>[^{{}}]*)\}} | {TEXT_COMMAND}
    | (?P<token>\\(?:begin|end)\{{\w+\}} | \\[a-zA-Z]+ | \\. | [<>]=
        | [0-9][0-9A-F.]*(?=_) | {NUMERAL} | [a-zA-Z]+ | \S)
    """,
    re.VERBOSE,
)
INEQUALITY = r"(?:[<>≤≥]|\\[lg](?:eq?|t)(?![a-z]))"
REWRITES = (
    (r"(?<=[\w)])(\*\*(?=[\w(-])| \*\* )", "^"),
    ("¢", " cents"),
    (r"\^\s*(\\circ|\{\s*\\circ\s*\})", "°"),
    (r"(?<=\d)(\{,\}|,\\!\s*|\\,|\\ )(?=\d{3}(?!\d))", ""),
    (r"(?<![\d.,])[1-9]\d{0,2}( \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    # `2e-1` is more likely to hold Euler's number than to mean 0.2.
    (r"(?<![\d.])(\d*\.\d+|1|\d+(?=[eE](?:\d|[+-]\d\d)))[eE]([+-]?\d+)", r"{\1*10^{\2}}"),
    (r"(?<![a-zA-Z])([apAP])\.?[mM]\.", r"\1m"),
    (r"^(\W*[\d.,]+) +([mgshlL])(?=(\^\d|/s)?\W*$)", r"\1\\text{\2}"),
    (r"\\(begin|end)\{[pb]?matrix\}|\\(begin|end)\{array\}(\{[clr]+\})?", r"\\\1\2{matrix}"),
    (r"(?s)\\left[(\[]\s*(\\begin\{matrix\}.*?\\end\{matrix\})\s*\\right[)\]]", r"\1"),
    (r"(?<=[a-z ])!=", "≠"),
    (r"(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?", ""),
    (r"(\d\^\{\w+\})(?=\d)", r"\1*"),
    (r"^m?\\(?:angle|overline)\s*\{?([A-Z]+)\}?(?=\s*=)", r"\1"),
    (r"\\mathbb\s*(?:\{R\}|R)(?![\^_+])", r"(-\\infty,\\infty)"),
    # Elsewhere "and" lists solutions. Between inequalities it is an intersection, which has no value here.
    (rf"({INEQUALITY}.*)\band\b(?=.*{INEQUALITY})", r"\1\\wedge "),
)


class Token(NamedTuple):
    text: str
    is_word: bool = False  # Whether it reads as prose after a number: `5 cats` does, and `5 ab` does not.


def tokenize(answer: str) -> list[Token]:
    r"""`$\dfrac{1}{2}$ inches.` -> \frac { 1 } { 2 } inches"""
    text = _plain_characters(answer).strip()
    if "\\begin" not in text:  # Outside a matrix, a double backslash was escaped once too often.
        text = text.replace("\\\\", "\\")
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    tokens: list[Token] = []
    for token in _scan(text, in_text=False):
        if not (token.text == "," and tokens and tokens[-1].text == ","):  # As in "1, 2, and 3".
            tokens.append(token)
    if tokens and tokens[-1].text in (".", ",", "。"):
        tokens.pop()
    if len(tokens) > 2 and tokens[0].text == tokens[-1].text == "*":  # Markdown's italics.
        return tokens[1:-1]
    return tokens


def join_thousands(answer: str) -> str:
    """`1,000` is one number, except inside brackets, where `(2,500)` is a pair."""

    def join(number: re.Match[str]) -> str:
        before = re.sub(r"\\[()\[\]]", "", answer[: number.start()])
        in_brackets = len(re.findall(r"[(\[]|\\\{|\\langle", before)) > len(re.findall(r"[)\]]|\\\}|\\rangle", before))
        return number[0] if in_brackets and ",0" not in number[0] else number[0].replace(",", "")

    return re.sub(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?!,?\d)", join, answer)


def _plain_characters(text: str) -> str:
    """Unicode's own normal form would turn 2² into 22, so raised, lowered and fraction characters go first."""

    def plain(part: str) -> str:
        return unicodedata.normalize("NFKC", part)

    text = re.sub("[⁰¹²³⁴-⁹⁻ⁿ]+", lambda found: f"^{{{plain(found[0])}}}", text)
    text = re.sub("[₀-₉]+", lambda found: f"_{{{plain(found[0])}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: "\\frac{{{}}}{{{}}}".format(*re.findall(r"\d+", plain(found[0]))), text)
    return plain(text)


def _scan(text: str, in_text: bool) -> Iterator[Token]:
    for found in TOKEN.finditer(text):
        if found["text"] is not None:
            yield from _scan(found["text"], in_text=True)
        elif token := found["token"]:
            stands_apart = found.start() == 0 or text[found.start() - 1] in " \t\n$*(/"
            token = SYNONYMS.get(token, token)
            yield Token(token, token.isalpha() and _is_word(token, in_text, stands_apart))


def _is_word(letters: str, in_text: bool, stands_apart: bool) -> bool:
    if len(letters) == 1:
        return unicodedata.category(letters) == "Lo" or (in_text and measure(letters) is not None)
    if in_text or measure(letters) or letters.lower() in MULTIPLES:
        return True
    # Variables are multiplied in alphabetical order, as in `abc`.
    is_product = letters == "abcd" or (len(letters) < 4 and list(letters) == sorted(letters) and letters != "is")
    return stands_apart and not is_product and not letters.isupper() and bool(re.search("[aeiou]", letters))
