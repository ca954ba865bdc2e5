"""What the pre-flight has learned of a run's tools and environments."""

from dataclasses import dataclass

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.config.schema import Config
from verl_lite.data.rows import Row
from verl_lite.data_hooks.columns import column_of
from verl_lite.registry import BUILT_IN_PARSERS
from verl_lite.supervisor.calls import Limits
from verl_lite.supervisor.supervisor import Supervisor
from verl_lite.tools.calls import Catalog
from verl_lite.tools.host import ToolProgram
from verl_lite.tools.parsers import Parser
from verl_lite.tools.template import ChatTemplate

MOST_CHARACTERS_IN_A_TOKEN = 32  # On average over a text. It spares tokenizing one that could never fit.


@dataclass(frozen=True)
class AgentSetup:
    settings: MultiTurnConfig
    catalog: Catalog
    template: ChatTemplate
    parser: Parser

    def environment_of(self, row: Row) -> str | None:
        """The name of its class."""
        if not self.settings.environment.path:
            return None
        named = column_of(row, "environment")
        return str(named).strip() if named else self.settings.environment.name


def start_supervisor(config: Config, describes: bool = False) -> Supervisor:
    settings, roles = config.actor_rollout_ref.rollout.multi_turn, config.actor_rollout_ref
    own_parser = settings.format if settings.has_tools and settings.format not in BUILT_IN_PARSERS else None
    longest = MOST_CHARACTERS_IN_A_TOKEN * config.max_sequence_length
    at_once, key = settings.max_concurrency, "multi_turn.timeout_s"
    return Supervisor(
        ToolProgram(settings, longest, own_parser, roles.model.external_lib, describes),
        Limits(settings.num_workers, at_once, at_once, settings.timeout_s, key, isolates_suspects=True),
        config.env_vars,
    )
