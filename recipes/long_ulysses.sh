#!/usr/bin/env bash
# Long responses with Ulysses sequence parallelism, on eight GPUs.
source "$(dirname "$0")/common.sh"
prepare_gsm8k
train --config-name long_ulysses "$@"
