"""Lets a reward file import verl's scorers without verl. Only a reward process puts this folder on its import path."""

import sys
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent


def provide_verl() -> None:
    """An installed verl is left alone. A folder that is only named verl, such as its checkout, does not count."""
    found = find_spec("verl")
    if found is None or found.origin is None:
        sys.path.append(str(FOLDER))


def advice_on(error: BaseException) -> str:
    """What to add to the report of an error that comes from asking for a part of verl that is not here."""
    module = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        module = getattr(error.obj, "__package__", None)
    if (module or "").partition(".")[0] != "verl" or str(FOLDER) not in sys.path:
        return ""
    names = sorted(path.stem for path in FOLDER.glob("verl/utils/reward_score/[!_]*.py"))
    return (
        "\nverl is not installed. Of its code, a reward file can import only verl.utils.reward_score, with "
        f"default_compute_score, {', '.join(names)} (see docs/rewards.md). "
        "Copy anything else into a file beside yours, or remove the import."
    )
