"""Chooses the trainer for a config. Importing this imports torch and Ray."""

from verl_lite.config.schema import Config
from verl_lite.sft.trainer import SftTrainer
from verl_lite.trainer.ray_trainer import RayPPOTrainer


def trainer_for(config: Config) -> type[RayPPOTrainer]:
    return SftTrainer if config.sft.enable else RayPPOTrainer
