#!/usr/bin/env bash
# The quick start's model on tasks that reasoning-gym generates and scores. It needs: pip install reasoning-gym
source "$(dirname "$0")/../common.sh"
train --config-name quickstart \
  "data.custom_cls.path='$recipes/reasoning_gym/tasks.py'" data.custom_cls.name=Tasks \
  data.train_files=chain_sum:train data.val_files=chain_sum:test data.max_prompt_length=128 \
  "reward.custom_reward_function.path='$recipes/reasoning_gym/tasks.py'" \
  trainer.experiment_name=reasoning_gym trainer.total_training_steps=10 "$@"
