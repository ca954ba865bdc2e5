"""Advantages, losses, KL and schedules, as pure functions. Importing this registers the built-in ones."""

from verl_lite.algorithms.advantages import AdvantageInputs
from verl_lite.algorithms.losses import PolicyInputs

__all__ = ["AdvantageInputs", "PolicyInputs"]
