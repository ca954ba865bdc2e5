#!/usr/bin/env bash
# DAPO on four nodes of the Ray cluster at RAY_ADDRESS. Run it in a folder that they all share.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name dapo "$@"
