"""The exception that `verl_lite` exports for tools and environments. This file imports nothing."""


class DiscardEpisode(Exception):
    """Raise this in a tool or an environment to leave the episode out, as when a service is down. Give the reason."""
