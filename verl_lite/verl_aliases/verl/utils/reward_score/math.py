"""The name of `math_reward` up to verl 0.5."""

from .math_reward import *  # noqa: F403
