"""Faults in the vLLM path, for `external_lib`. VLLM_PLANTED in the driver's environment chooses one."""

import os
import signal

from verl_lite.rollout import vllm

load_weights = vllm.VllmRollout.load_weights


def sync_only_once(rollout, weights, version):
    if not hasattr(rollout, "synced"):
        load_weights(rollout, weights, version)
    rollout.synced = rollout._has_weights = True


if os.environ["VLLM_PLANTED"] == "stale":
    vllm.VllmRollout.load_weights = sync_only_once
elif os.environ["RANK"] == "1":
    vllm.report_progress = lambda: os.kill(os.getpid(), signal.SIGKILL)  # It is called after each decoding step.
