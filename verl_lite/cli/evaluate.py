"""The command line of `verl-lite eval`."""

import argparse
import os
import re
from pathlib import Path

from verl_lite.errors import ConfigError
from verl_lite.utils.heavy_imports import heavy_imports

OVERRIDE = re.compile(r"~[\w.]+\.[\w.]+$|[+~]{0,2}[\w.]+=")


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="+", metavar="TARGET|KEY=VALUE", help="run folders, checkpoints or models; and overrides"
    )
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--n", type=int, help="responses for each prompt; by default, as in the run's validation")
    parser.add_argument("--threshold", type=float, help="the acc, or else the score, at which a response passes (1)")
    parser.add_argument("--all-checkpoints", action="store_true", help="of a run folder, not only its newest")
    parser.add_argument("--config-name", "-cn", help="take prompts and reward from here, not from the first checkpoint")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of that config file")


def evaluate(arguments: argparse.Namespace) -> None:
    overrides = [word for word in arguments.overrides if OVERRIDE.match(word) and not os.path.exists(word)]
    given = [word for word in arguments.overrides if word not in overrides]
    if not given:
        raise ConfigError("Name what to evaluate: a run folder, a checkpoint or a model.")
    if arguments.n is not None and arguments.n < 1:
        raise ConfigError(f"--n {arguments.n} is not positive.")
    if arguments.threshold is not None:
        overrides.append(f"trainer.pass_threshold={arguments.threshold}")

    with heavy_imports():
        from verl_lite.controller import cluster
        from verl_lite.evaluation.evaluate import Evaluation
        from verl_lite.evaluation.targets import configs_for, find_targets

    has_preset = arguments.config_name or arguments.config_path
    preset = (arguments.config_name or "ppo_trainer", arguments.config_path) if has_preset else None
    targets = find_targets(given, arguments.all_checkpoints)
    configs = configs_for(targets, overrides, preset, arguments.n)
    with cluster.left_as_found():
        Evaluation(targets, configs, arguments.out.expanduser().absolute()).run()
