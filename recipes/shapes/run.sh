#!/usr/bin/env bash
# SmolVLM-256M-Instruct learns to answer with the number of circles in a picture. It draws its own data.
source "$(dirname "$0")/../common.sh"
[[ -f data/shapes/shuffled.jsonl ]] || "$PYTHON" "$recipes/shapes/draw.py" data/shapes
train --config-name shapes "reward.custom_reward_function.path='$recipes/shapes/reward.py'" "$@"
