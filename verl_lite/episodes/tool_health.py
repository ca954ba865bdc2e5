"""Notices a tool that is broken, or whose service is down. Only the model would otherwise learn of it."""

import logging
from collections import Counter

from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.errors import Failure, ToolError

log = logging.getLogger("verl_lite")
FEWEST_CALLS = 20  # Fewer calls than this say too little about a share.


class ToolHealth:
    """Counts each tool's calls, and those that raised, hung, crashed or discarded their episode.

    A call that the model got wrong never reaches the tool, and is not counted.
    """

    def __init__(self, settings: MultiTurnConfig) -> None:
        self._most = settings.max_tool_failure_ratio
        self._calls = Counter[str]()
        self._failures = Counter[str]()
        self._last_report: dict[str, str] = {}
        self._warned: set[tuple[str, str]] = set()

    def count(self, tool: str, failure: str | None) -> None:
        """`failure` is the report of a call that failed."""
        self._calls[tool] += 1
        if failure:
            self._failures[tool] += 1
            self._last_report[tool] = failure

    def check(self) -> None:
        """Call this when a batch of episodes has ended. Before that, quick failures would outnumber slow successes."""
        for tool, calls in list(self._calls.items()):
            if calls < FEWEST_CALLS:
                continue
            del self._calls[tool]
            failures = self._failures.pop(tool, 0)
            if failures > self._most * calls:
                message = (
                    f"The tool {tool} failed in {failures} of its last {calls} calls, which is more than "
                    f"{MULTI_TURN}.max_tool_failure_ratio={self._most:g} allows. The last time:\n"
                    f"{self._last_report[tool]}\n"
                    "Check the tool and its service. If the model's arguments are to blame, have the tool return its "
                    "error as text, or set that key to 1."
                )
                raise ToolError(Failure("tool", message))

    def warn_once(self, source: str, event: str, warning: str) -> None:
        if (source, event) not in self._warned:
            self._warned.add((source, event))
            log.warning(warning)
