"""A verl-style trainer for reinforcement learning on language models. docs/python-api.md lists what is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from verl_lite.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    DataError,
    DivergedError,
    ModelError,
    RefusedError,
    RewardError,
    RunFailedError,
    StoppedError,
    ToolError,
    VerlLiteError,
    WorkerError,
)
from verl_lite.registry import function_tool, register_adv_est, register_policy_loss, register_tool_parser
from verl_lite.tools.discard import DiscardEpisode

if TYPE_CHECKING:
    from verl_lite.config.loading import load_config
    from verl_lite.trainer.ray_trainer import RayPPOTrainer

__all__ = [
    "CheckpointError",
    "ClusterError",
    "ConfigError",
    "DataError",
    "DiscardEpisode",
    "DivergedError",
    "ModelError",
    "RayPPOTrainer",
    "RefusedError",
    "RewardError",
    "RunFailedError",
    "StoppedError",
    "ToolError",
    "VerlLiteError",
    "WorkerError",
    "function_tool",
    "load_config",
    "register_adv_est",
    "register_policy_loss",
    "register_tool_parser",
]

_LAZY = {"load_config": "verl_lite.config.loading", "RayPPOTrainer": "verl_lite.trainer.ray_trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'verl_lite' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
