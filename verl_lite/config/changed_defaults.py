"""The defaults that have changed since 0.1.0. A run keeps those with which it started."""

from typing import Any

from verl_lite.config.keys import FIELDS
from verl_lite.config.multi_turn import MULTI_TURN

# When you change a default, add its key here with the value that it had. A later change needs no second line.
EARLIER_DEFAULTS: dict[str, Any] = {
    f"{MULTI_TURN}.max_tool_response_length": 256,
    f"{MULTI_TURN}.max_tool_failure_ratio": 1.0,
    "actor_rollout_ref.rollout.max_kept_tokens": 0,
    "actor_rollout_ref.actor.router_replay.mode": "disabled",
    "trainer.max_skipped_share": 1.0,
    "trainer.check_memory": False,
}


def present_defaults() -> dict[str, Any]:
    return {key: FIELDS[key].default for key in EARLIER_DEFAULTS}
