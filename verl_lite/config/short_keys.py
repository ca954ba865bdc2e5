"""Short names for dotted keys, for the names of folders, columns and curves."""

from collections.abc import Collection

# Alone, these last parts would not say whose path or name it is.
VAGUE = ("path", "name", "enable", "type", "mode")


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """The fewest last parts of each key that tell it from the others.

    >>> short_keys(["trainer.seed", "data.seed", "critic.optim.lr"])
    {'trainer.seed': 'trainer.seed', 'data.seed': 'data.seed', 'critic.optim.lr': 'lr'}
    """
    short = {}
    for key in keys:
        parts = key.split(".")
        endings = (".".join(parts[-depth:]) for depth in range(1 + (parts[-1] in VAGUE), len(parts)))
        unique = (end for end in endings if not any(f".{other}".endswith(f".{end}") for other in keys if other != key))
        short[key] = next(unique, key)
    return short
