"""The checks of `verl-lite check`, for one config."""

from typing import Any, NamedTuple

from verl_lite.config.plan import describe_plan, plan_summary
from verl_lite.config.schema import Config
from verl_lite.utils.heavy_imports import heavy_imports


class Checked(NamedTuple):
    """What a passed check found, as text and as the fields of `--json`."""

    text: str
    summary: dict[str, Any]


def check_config(config: Config, config_only: bool) -> Checked:
    if config_only:
        return Checked(describe_plan(config, None), plan_summary(config, None))
    with heavy_imports():
        from verl_lite.cli.trainers import trainer_for

    passed = trainer_for(config).check(config)
    context = passed.context
    summary = plan_summary(context.config, len(context.inputs.train))
    summary["scorer"] = context.inputs.scorer
    summary["estimated_memory_gib"] = passed.memory_gib
    summary["layout"] = "padded" if context.inputs.actor.why_not_packed else "packed"
    return Checked(passed.describe(), summary)
