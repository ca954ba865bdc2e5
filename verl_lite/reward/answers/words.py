"""What the words beside a number mean: a unit, a multiple, or a different answer altogether."""

import re
from collections.abc import Iterable

# Each group starts with the name under which its spellings are compared.
_MEASURES = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre | in inch inche |
    ft foot feet | yd yard | mi mile | mg milligram | g gm gram | kg kilogram | lb pound | oz ounce |
    ml milliliter millilitre | l liter litre | gal gallon | s sec second | min minute | h hr hour | day | week | month |
    yr year | dollar usd | cent | ° deg degree | rad radian | % percent percentage pct | am | pm |
    2 sq square squared | 3 cu cubic cubed | mph | celsius c | fahrenheit f
"""
MEASURES = {name: group.split()[0] for group in _MEASURES.split("|") for name in group.split()}
MULTIPLES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
MULTIPLES |= {"百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}

# "5 or more" and "5 thirds" are not 5.
CHANGES_THE_VALUE = re.compile(
    r"\b(or|not|no|never|wrong|incorrect|maybe|than|least|most|plus|minus|negative|divided|root|power|factorial"
    r"|twice|half|halves|(third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth)s"
    r"|one|two|three|four|five|six|seven|eight|nine|ten|hundreds|thousands|millions|billions)\b",
    re.IGNORECASE,
)


def measure(word: str) -> str | None:
    """The standard name of a unit of measure: `inches` -> `in`."""
    word = word.lower()
    return MEASURES.get(word) or (MEASURES.get(word.removesuffix("s")) if len(word) > 2 else None)


def unit_names(words: Iterable[str]) -> frozenset[str]:
    names = {measure(word) or word.lower().removesuffix("s") for word in words} - {"per", "unit"}
    return frozenset(names - {"mph"} | {"mi", "h"} if "mph" in names else names)


def units_agree(first: frozenset[str], second: frozenset[str]) -> bool:
    """Either side may leave its unit out or use more words, but `5 cm` is not `5 m`."""
    if not first or not second:
        return True
    differing_measures = (first ^ second) & set(MEASURES.values()) - {"celsius", "fahrenheit"}
    return (first <= second or second <= first) and not differing_measures
