"""What the pre-flight has learned of a run's tools, environments or agent, and how their processes are started."""

from dataclasses import dataclass

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.config.schema import Config
from verl_lite.config.secrets import remember_secrets
from verl_lite.data.rows import Row
from verl_lite.supervisor.calls import Limits
from verl_lite.supervisor.imports import absolute_source
from verl_lite.supervisor.supervisor import Supervisor
from verl_lite.tools.calls import Catalog
from verl_lite.tools.host import ToolProgram
from verl_lite.tools.mcp_config import McpEntry, read_servers
from verl_lite.tools.parsers import Parser
from verl_lite.tools.row_settings import environment_of
from verl_lite.tools.template import ChatTemplate
from verl_lite.tools.tool_config import read_tool_config
from verl_lite.tools.verl_tools import ToolEntry
from verl_lite.utils.redaction import known_masks

MOST_CHARACTERS_IN_A_TOKEN = 32  # On average over a text. A longer one is not even sent to the driver.


@dataclass(frozen=True)
class AgentSetup:
    """`why_no_tools` is what an outside agent is told if it sends tools that the chat template cannot show."""

    settings: MultiTurnConfig
    catalog: Catalog
    template: ChatTemplate
    parser: Parser
    why_no_tools: str | None = None

    def environment_of(self, row: Row) -> str | None:
        return environment_of(row, self.settings)


def start_supervisor(config: Config, describes: bool = False, timeout_s: float | None = None) -> Supervisor:
    return Supervisor(program_of(config, describes), limits_of(config, timeout_s), config.env_vars)


def program_of(config: Config, describes: bool = False, base_url: str | None = None) -> ToolProgram:
    settings = config.actor_rollout_ref.rollout.multi_turn
    encoding = config.data.encoding
    remember_secrets(config)
    entries: list[ToolEntry | McpEntry] = []
    if settings.tool_config_path:
        entries += read_tool_config(absolute_source(settings.tool_config_path), encoding, config.env_vars)
    if settings.mcp_config_path:
        entries.append(McpEntry(read_servers(absolute_source(settings.mcp_config_path), encoding, config.env_vars)))
    return ToolProgram(
        settings,
        longest_text=MOST_CHARACTERS_IN_A_TOKEN * config.max_sequence_length,
        entries=tuple(entries),
        external_lib=config.actor_rollout_ref.model.external_lib,
        max_pixels=config.data.max_image_pixels if config.data.use_images else None,
        describes=describes,
        base_url=base_url,
        masks=known_masks(),
        env_vars=config.env_vars,
    )


def limits_of(config: Config, timeout_s: float | None = None) -> Limits:
    settings = config.actor_rollout_ref.rollout.multi_turn
    # An agent is one call for its whole episode, and must leave room for the calls that parse its turns.
    calls = settings.max_concurrency + (settings.max_open_environments if settings.agent.is_on else 0)
    return Limits(
        processes=settings.num_workers,
        calls_at_once=calls,
        calls_in_a_process=calls,
        timeout_s=max(timeout_s or 0, settings.timeout_s),
        timeout_key="multi_turn.timeout_s",
        isolates_suspects=True,
    )
