#!/usr/bin/env bash
# The task of calculator.sh, played by an agent that knows nothing of the trainer. It needs: pip install ".[agents]" openai
source "$(dirname "$0")/../common.sh"
turns=actor_rollout_ref.rollout.multi_turn
train --config-name calculator \
  "$turns.agent.path='$recipes/own_agent/agent.py'" \
  $turns.function_tool_path=null $turns.format=null reward.custom_reward_function.path=null \
  trainer.experiment_name=own_agent "$@"
