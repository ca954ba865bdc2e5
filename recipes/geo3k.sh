#!/usr/bin/env bash
# GRPO on Geometry3K's diagrams with a 7B vision model, on eight GPUs.
source "$(dirname "$0")/common.sh"
prepare geo3k "${GEO3K_SOURCE:-}"
train --config-name geo3k "$@"
