#!/usr/bin/env bash
# PPO on GSM8K with Qwen2.5-0.5B-Instruct, on one GPU.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_ppo "$@"
