"""Turns a failure of the user's code at the pre-flight into a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl_lite.errors import DataError, VerlLiteError
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.imports import absolute_source, import_source
from verl_lite.supervisor.worker import describe_error


@contextmanager
def refusing(subject: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except VerlLiteError:
        raise
    except UnusableProgramError as error:
        raise DataError(f"{subject} cannot be used: {error}{advice}") from None
    except (Exception, SystemExit) as error:
        raise DataError(f"{subject} {describe_error(error)}{advice}") from None


def find_in(source: str, name: str | None, key: str) -> Any:
    """A function or a class of the user's file. `key` is the section that names them."""
    module = import_source(absolute_source(source), key)
    found = getattr(module, name or "", None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UnusableProgramError(f"it defines no {name}, only: {', '.join(own) or 'nothing'}. Check {key}.")
    return found
