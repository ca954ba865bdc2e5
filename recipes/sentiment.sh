#!/usr/bin/env bash
# PPO with a reward model on a laptop: distilgpt2 learns to write kind reviews.
source "$(dirname "$0")/common.sh"
train --config-name sentiment "$@"
