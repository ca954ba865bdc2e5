#!/usr/bin/env bash
# GRPO on GSM8K with a 7B model, on eight GPUs.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_grpo_7b "$@"
