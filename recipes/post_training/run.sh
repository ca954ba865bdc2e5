#!/usr/bin/env bash
# A warm start teaches SmolLM2-135M-Instruct to write tool calls, and GRPO then trains it on three tasks at once.
source "$(dirname "$0")/../common.sh"
[[ -f data/post_training/calls.jsonl ]] || "$PYTHON" "$recipes/post_training/tasks.py" data/post_training/calls.jsonl
"$PYTHON" -m verl_lite.main_sft --config-name "$recipes/post_training/warm_start.yaml"
train --config-name "$recipes/post_training/mix.yaml" "$@"
