"""What a check found, and how that is shown."""

import textwrap
from dataclasses import dataclass
from typing import Literal

Status = Literal["pass", "fallback", "fail"]
STATUSES: tuple[Status, ...] = ("pass", "fallback", "fail")
NAME_WIDTH = 51


@dataclass(frozen=True)
class Result:
    """After a `fallback`, a run is right but slower. `details`, such as stacks, go to the file alone."""

    check: str
    status: Status
    found: str
    cure: str = ""
    details: str = ""

    def __str__(self) -> str:
        head = f"{self.status:<10}{self.check:<{NAME_WIDTH}}"
        lines = [*self.found.splitlines(), f"Cure: {self.cure}"] if self.cure else self.found.splitlines()
        return head + textwrap.indent("\n".join(lines), " " * len(head)).lstrip()


def summary(results: list[Result]) -> str:
    return ", ".join(f"{sum(one.status == status for one in results)} {status}" for status in STATUSES)
