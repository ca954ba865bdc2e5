#!/usr/bin/env bash
# GRPO on GSM8K with Qwen3-30B-A3B, on sixteen GPUs.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_qwen3_30b_a3b "$@"
