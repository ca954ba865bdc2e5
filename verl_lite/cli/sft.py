"""The command line of `python -m verl_lite.main_sft`. verl's commands start it with torchrun, and that works too."""

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack

from verl_lite.cli.common import add_config_arguments, exit_code_of, parse
from verl_lite.cli.train import config_text, train
from verl_lite.errors import ConfigError
from verl_lite.sft.keys import PRESET, load_sft_config
from verl_lite.utils.streams import forgive_lost_output

# The workers would take these for their own ranks and rendezvous.
TORCHRUNS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m verl_lite.main_sft", description="Fine-tune on conversations.")
    add_config_arguments(parser)
    parser.set_defaults(config_name=PRESET)
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config and stop")
    arguments = parse(parser, argv)
    forgive_lost_output()
    with ExitStack() as until_reported:
        return exit_code_of(lambda: _launch(arguments, until_reported))


def _launch(arguments: argparse.Namespace, until_reported: ExitStack) -> None:
    layout = []
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if os.environ["LOCAL_RANK"] != "0":  # The first process is the driver, and starts a worker for each.
            return
        layout = _take_over_from_torchrun()
    config = load_sft_config([*layout, *arguments.overrides], arguments.config_name, arguments.config_path)
    if arguments.cfg:
        print(config_text(config, resolve=False), end="")
    else:
        train(config, until_reported)


def _take_over_from_torchrun() -> list[str]:
    """Returns the overrides that give as many workers as torchrun was asked for."""
    import torch

    workers = int(os.environ["LOCAL_WORLD_SIZE"])
    if int(os.environ["WORLD_SIZE"]) > workers:
        raise ConfigError(
            "On several nodes, start one driver on a Ray cluster, with trainer.nnodes and without torchrun "
            "(see docs/clusters.md)."
        )
    for name in [name for name in os.environ if name.startswith(TORCHRUNS)]:
        del os.environ[name]
    if workers > 1 and os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun has set it.
        del os.environ["OMP_NUM_THREADS"]
    device = [] if torch.cuda.device_count() else ["trainer.device=cpu"]
    return [f"trainer.n_gpus_per_node={workers}", *device]
