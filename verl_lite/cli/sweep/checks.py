"""Checks every run of a sweep before the first one starts."""

from collections.abc import Sequence

from verl_lite.cli.check import Checked, check_config
from verl_lite.cli.sweep.plan import Sweep, SweepRun, each_message_once
from verl_lite.config.schema import Config
from verl_lite.errors import RefusedError, RunFailedError


def check_sweep(sweep: Sweep, config_only: bool) -> Checked:
    """`verl-lite check --multirun`. Raises one error that lists every run that cannot start."""
    verdicts = check_each([run.config for run in sweep.runs], config_only)
    passed = refuse_unless_passed(sweep, sweep.runs, verdicts)
    plans, runs = [], []
    for run, checked in zip(sweep.runs, passed, strict=True):
        plans.append(f"== {run.name}\n{checked.text}")
        facts = {"name": run.name, "folder": str(run.folder), "values": run.values, "finished": not run.action.trains}
        runs.append(facts | checked.summary)
    text = "\n\n".join([*plans, describe_sweep(sweep)])
    return Checked(text, {"folder": str(sweep.folder.path), "runs": runs})


def check_each(configs: Sequence[Config], config_only: bool = False) -> list[Checked | str]:
    """For each config, what the check found, or the reason for its refusal."""
    verdicts: list[Checked | str] = []
    with each_message_once():
        for config in configs:
            try:
                verdicts.append(check_config(config, config_only))
            except (RefusedError, RunFailedError) as error:
                verdicts.append(str(error))
    return verdicts


def refuse_unless_passed(sweep: Sweep, runs: Sequence[SweepRun], verdicts: Sequence[Checked | str]) -> list[Checked]:
    sweep.refusals += [(run.values, why) for run, why in zip(runs, verdicts, strict=True) if isinstance(why, str)]
    sweep.refuse_bad_runs()
    return [verdict for verdict in verdicts if isinstance(verdict, Checked)]


def describe_sweep(sweep: Sweep) -> str:
    width = max(len(run.name) for run in sweep.runs)
    heading = f"A sweep of {sweep.size} run{'s' * (sweep.size > 1)} in {sweep.folder.path}"
    return "\n".join([heading, *(f"  {run.name:<{width}}  {run.action.description}" for run in sweep.runs)])
