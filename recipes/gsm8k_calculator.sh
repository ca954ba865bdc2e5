#!/usr/bin/env bash
# GRPO on GSM8K with Qwen2.5-7B-Instruct and a calculator, on eight GPUs.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_calculator "$@"
