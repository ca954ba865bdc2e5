#!/usr/bin/env bash
# Asynchronous GRPO on two nodes of the Ray cluster at RAY_ADDRESS. Run it in a folder that they both share.
# On Slurm, with the data in place: verl-lite submit --config-name gsm8k_separate_async
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name gsm8k_separate_async "$@"
