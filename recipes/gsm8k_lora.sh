#!/usr/bin/env bash
# GRPO on GSM8K with LoRA, on one GPU.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_lora "$@"
