#!/usr/bin/env bash
# The quick start's model guesses a number in a game from textarena. It needs: pip install textarena
source "$(dirname "$0")/../common.sh"
turns=actor_rollout_ref.rollout.multi_turn
train --config-name quickstart \
  "data.custom_cls.path='$recipes/textarena/game.py'" data.custom_cls.name=Seeds \
  data.train_files=0-255 data.val_files=1000-1015 data.max_prompt_length=256 data.max_response_length=384 \
  "$turns.environment.path='$recipes/textarena/game.py'" $turns.environment.name=Game $turns.max_turn_length=12 \
  reward.custom_reward_function.path=null \
  trainer.experiment_name=textarena trainer.total_training_steps=6 "$@"
