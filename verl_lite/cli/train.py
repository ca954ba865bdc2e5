"""The command line of `python -m verl_lite.main_ppo`."""

import argparse
from collections.abc import Sequence

from verl_lite.cli.common import add_config_arguments, config_from, exit_code_of, parse
from verl_lite.config.loading import config_to_yaml


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m verl_lite.main_ppo", description="Train with PPO, GRPO or their kin.")
    add_config_arguments(parser)
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config and stop")
    parser.add_argument("--resolve", action="store_true", help="as in Hydra; the printed config is always resolved")
    arguments = parse(parser, argv)
    return exit_code_of(lambda: _train(arguments))


def _train(arguments: argparse.Namespace) -> None:
    config = config_from(arguments)
    if arguments.cfg:
        print(config_to_yaml(config), end="")
        return

    from verl_lite.controller import cluster
    from verl_lite.trainer.ray_trainer import RayPPOTrainer

    with cluster.left_as_found():  # Whatever Ray still has to say comes before the cause of a failure.
        RayPPOTrainer(config).fit()
