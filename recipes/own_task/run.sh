#!/usr/bin/env bash
# Your own table of prompts and your own reward, on the quick start's model and settings.
source "$(dirname "$0")/../common.sh"
train --config-name quickstart \
  "data.train_files='$recipes/own_task/questions.csv'" data.val_files=null \
  data.prompt_key=question data.answer_key=answer \
  "reward.custom_reward_function.path='$recipes/own_task/reward.py'" \
  actor_rollout_ref.actor.optim.lr=2e-5 \
  trainer.experiment_name=own_task trainer.total_training_steps=10 "$@"
