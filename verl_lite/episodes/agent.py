"""Runs episodes with tools or an environment, and decides what becomes of one whose code fails."""

import itertools
import logging
import socket
from collections.abc import Callable

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.schema import Config
from verl_lite.data.prompts import Prompt
from verl_lite.data.records import BadRow
from verl_lite.episodes.conversation import Conversation
from verl_lite.episodes.loop import Generate, run_episode
from verl_lite.episodes.trajectory import Trajectory
from verl_lite.errors import Failure, ToolError
from verl_lite.supervisor.calls import SessionLostError, UnusableProgramError
from verl_lite.tools.calls import ToolResult
from verl_lite.tools.setup import AgentSetup
from verl_lite.tools.toolbox import EpisodeError, Toolbox

log = logging.getLogger("verl_lite")
LOGGED_SKIPS = 5
SHARED_TRIES = 3


class Agent:
    def __init__(self, config: Config, setup: AgentSetup) -> None:
        self._config, self._setup, self._toolbox = config, setup, Toolbox(config)
        self._skips, self._noticed = 0, set[tuple[str, str]]()

    async def run(self, prompt: Prompt, new_generate: Callable[[], Generate]) -> Trajectory | None:
        """None is an episode that was left out. One that lost its process through no fault of its own starts again."""
        alone = False
        for restarts in itertools.count():
            try:
                return await self._attempt(prompt, new_generate(), alone, restarts)
            except SessionLostError as lost:
                if alone:
                    error = EpisodeError("The process that kept this episode's state died between two calls.")
                    break
                alone = lost.suspect or restarts + 1 >= SHARED_TRIES
            except BadRow as problem:
                error = EpisodeError(f"A tool's result or an observation cannot be shown to the model: {problem}.")
                break
            except EpisodeError as problem:
                error = problem
                break
        self._fail_or_skip(error, prompt)
        return None

    def close(self) -> None:
        self._toolbox.close()

    async def _attempt(self, prompt: Prompt, generate: Generate, alone: bool, restarts: int) -> Trajectory:
        connection, context = self._toolbox.connect(alone), self._config.max_sequence_length
        conversation = Conversation(self._setup, prompt, connection, self._notice)
        try:
            prompt = await conversation.start(context)
            room = min(self._config.data.max_response_length, context - len(prompt.ids))
            trajectory = await run_episode(prompt, generate, room, conversation)
            await conversation.close()
        finally:
            connection.close_soon()
        trajectory.interaction, conversation.record.restarts = conversation.record, restarts
        return trajectory

    def _fail_or_skip(self, error: EpisodeError, prompt: Prompt) -> None:
        report, cause = f"{error}\nThe episode was for {prompt.origin} (data source {prompt.data_source}).", error.cause
        if isinstance(cause, UnusableProgramError):
            report = f"The tools or the environment cannot be used: {cause}"
        elif self._setup.settings.on_error == "fail":
            report += f"\nTo leave such episodes out instead, set {MULTI_TURN}.on_error=skip."
        else:
            self._skips += 1
            if self._skips <= LOGGED_SKIPS:
                last = "\nFurther skips are counted but not logged." if self._skips == LOGGED_SKIPS else ""
                log.warning(f"Skipped under multi_turn.on_error=skip. {report}{last}")
            return
        pid, signal = (cause.pid, cause.signal) if cause else (None, None)
        raise ToolError(Failure("tool", report, host=socket.gethostname(), pid=pid, signal=signal))

    def _notice(self, tool: str, result: ToolResult) -> None:
        """Only the model would otherwise learn that a tool has a bug, or that its results are cut."""
        if result.report and self._is_new(tool, "raised"):
            log.warning(
                f"The tool {tool} {result.report}\nThe model gets such an error as its result. Further ones are "
                "counted in tools/failure_frequency."
            )
        if result.was_cut and self._is_new(tool, "cut"):
            limit = self._setup.settings.max_tool_response_length
            log.warning(f"A result of {tool} was cut to {MULTI_TURN}.max_tool_response_length={limit} characters.")

    def _is_new(self, tool: str, event: str) -> bool:
        is_new = (tool, event) not in self._noticed
        self._noticed.add((tool, event))
        return is_new
