r"""A currency's sign stands before the number and is no token, so `\$5` and `5 cents` are told apart here."""

import re

from verl_lite.reward.answers.tokens import tokenize
from verl_lite.reward.answers.words import MULTIPLES, measure

SIGNS = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen"}
NAMES = {name: name for name in (*SIGNS.values(), "cent", "penny", "rupee")}
NAMES |= {"usd": "dollar", "eur": "euro", "gbp": "pound", "yuan": "yen", "pence": "penny", "pennie": "penny"}
# A pair of dollar signs is a formula, and a single one is money.
LONE_DOLLAR = re.compile(r"^(\s*+\**+)\$(?=[\d.][^$]*$)")


def with_dollar_escaped(text: str) -> str:
    r"""`$5` -> `\$5`, and `$5$` stays."""
    return LONE_DOLLAR.sub(r"\1\\$", text)


def currencies_agree(first: str, second: str) -> bool:
    """Either may leave its unit out, but a sum of money is in no other currency, and is no length or percentage."""
    ours = _units(first)
    theirs = _units(second)
    has_a_sign = any(sign in first or sign in second for sign in SIGNS)
    return not (has_a_sign and ours and theirs) or ours == theirs


def _units(text: str) -> set[str]:
    currencies = {name for sign, name in SIGNS.items() if sign in text}
    word = _word_after_the_number(text)
    if currency := NAMES.get(word.removesuffix("s")):
        return currencies | {currency}
    # "in" is more often the start of "in total" than an inch.
    if not currencies and word != "in" and (unit := measure(word)):
        return {unit}
    return currencies


def _word_after_the_number(text: str) -> str:
    tokens = [token.text.lower() for token in tokenize(text)]
    numerals = [place for place, token in enumerate(tokens) if token[-1].isdigit()]
    following = tokens[numerals[-1] + 1 :] if numerals else []
    return next((token for token in following if token != "}" and token not in MULTIPLES), "")
