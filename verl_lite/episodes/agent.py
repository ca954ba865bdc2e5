"""Runs episodes with tools, an environment or an outside agent, and decides what becomes of one whose code fails."""

import itertools
import logging
import socket
from collections.abc import Callable

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.schema import Config
from verl_lite.controller.node_supervisor import NodeSupervisor, other_nodes, own_address
from verl_lite.data.prompts import Prompt
from verl_lite.data.records import BadRow
from verl_lite.episodes.conversation import Conversation
from verl_lite.episodes.episode import Episode
from verl_lite.episodes.tool_health import ToolHealth
from verl_lite.episodes.turns import run_episode
from verl_lite.errors import Failure, ToolError
from verl_lite.rollout.interface import Generate
from verl_lite.supervisor.calls import SessionLostError, UnusableProgramError
from verl_lite.supervisor.supervisor import Supervisor
from verl_lite.tools.setup import AgentSetup, limits_of, program_of
from verl_lite.tools.toolbox import Connection, EpisodeDiscardedError, EpisodeError, Toolbox

log = logging.getLogger("verl_lite")
LOGGED_SKIPS = 5
SHARED_TRIES = 3


class Agent:
    def __init__(self, config: Config, setup: AgentSetup) -> None:
        self._config = config
        self._setup = setup
        nodes = other_nodes() if setup.settings.nodes == "all" else []
        self._outside = None
        if setup.settings.agent.is_on:
            from verl_lite.episodes.outside_agent import OutsideAgent  # Only a run with an agent needs aiohttp.

            self._outside = OutsideAgent(config, setup, own_address() if nodes else "127.0.0.1")
        program = program_of(config, base_url=self._outside.endpoint.base_url if self._outside else None)
        work = (program, limits_of(config), config.env_vars)
        remote = [NodeSupervisor(node, *work, config.watchdog.cluster_timeout_s) for node in nodes]
        self._toolbox = Toolbox(setup.settings, [Supervisor(*work), *remote])
        self._skips = 0
        self.health = ToolHealth(setup.settings)

    async def start_serving(self) -> None:
        if self._outside:
            await self._outside.endpoint.start()

    async def stop_serving(self) -> None:
        if self._outside:
            await self._outside.endpoint.stop()

    async def run(self, prompt: Prompt, new_generate: Callable[[], Generate]) -> Episode | None:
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

    async def _attempt(self, prompt: Prompt, generate: Generate, alone: bool, restarts: int) -> Episode:
        connection = self._toolbox.connect(alone)
        run = self._outside.run if self._outside else self._converse
        try:
            episode = await run(prompt, generate, connection)
        finally:
            connection.close_soon()
        assert episode.interaction
        episode.interaction.restarts = restarts
        return episode

    async def _converse(self, prompt: Prompt, generate: Generate, connection: Connection) -> Episode:
        """Our own loop: the model leads, and tools and an environment answer it."""
        context = self._config.max_sequence_length
        conversation = Conversation(self._setup, prompt, connection, self.health)
        prompt = await conversation.start(context)
        room = min(self._config.data.max_response_length, context - len(prompt.ids))
        episode = await run_episode(prompt, generate, room, conversation)
        await conversation.close()
        episode.interaction = conversation.record
        return episode

    def _fail_or_skip(self, error: EpisodeError, prompt: Prompt) -> None:
        report = f"{error}\nThe episode was for {prompt.origin} (data source {prompt.data_source})."
        cause = error.cause
        if isinstance(error, EpisodeDiscardedError):
            return self._note_skip(report)
        if isinstance(cause, UnusableProgramError):
            report = f"The tools, the environment or the agent cannot be used: {cause}"
        elif self._setup.settings.on_error == "fail":
            report += f"\nTo leave such episodes out instead, set {MULTI_TURN}.on_error=skip."
        else:
            return self._note_skip(f"Skipped under multi_turn.on_error=skip. {report}")
        pid = cause.pid if cause else None
        signal = cause.signal if cause else None
        host = (cause.host if cause else None) or socket.gethostname()
        raise ToolError(Failure("tool", report, host=host, pid=pid, signal=signal))

    def _note_skip(self, report: str) -> None:
        self._skips += 1
        if self._skips <= LOGGED_SKIPS:
            last = "\nFurther skips are counted but not logged." if self._skips == LOGGED_SKIPS else ""
            log.warning(f"{report}{last}")
