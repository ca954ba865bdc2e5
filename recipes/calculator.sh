#!/usr/bin/env bash
# GRPO on a laptop: SmolLM2-135M-Instruct learns to use a calculator.
source "$(dirname "$0")/common.sh"
train --config-name calculator "$@"
