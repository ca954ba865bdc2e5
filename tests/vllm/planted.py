"""Faults in the vLLM path, for `external_lib`. VLLM_PLANTED in the driver's environment chooses one."""

import os
import signal
from itertools import count

from verl_lite.rollout.vllm import engine as vllm
from verl_lite.rollout.vllm import setup as vllm_setup

FAULT, _, TENSOR = os.environ["VLLM_PLANTED"].partition(":")
load_weights, add, rename = vllm.VllmRollout.load_weights, vllm.VllmRollout.add, vllm.under_checkpoint_names
# The first sync and the first requests are those of the comparison at the start.
syncs, batches = count(), count()


def sync_only_once(rollout, weights, version):
    if not next(syncs):
        load_weights(rollout, weights, version)
    rollout._has_weights = True


def die_in_the_first_step(rollout, requests):
    add(rollout, requests)
    if next(batches) and os.environ["RANK"] == "1":
        vllm.report_progress = lambda: os.kill(os.getpid(), signal.SIGKILL)  # It is called after each decoding step.


def tampered(model, weights):
    """This comes after our own check of the names, as a fault in vLLM's loader would."""
    for name, tensor in rename(model, weights):
        if TENSOR not in name:
            yield name, tensor
        elif FAULT == "wrong":
            yield name, tensor.flip(0)


def build_with_a_stuck_cache(*arguments, build=vllm_setup.build_llm):
    llm = build(*arguments)
    llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool.get_new_blocks(1)
    return llm


if FAULT == "stale":
    vllm.VllmRollout.load_weights = sync_only_once
elif FAULT == "kill":
    vllm.VllmRollout.add = die_in_the_first_step
elif FAULT == "stuck cache":
    vllm_setup.build_llm = build_with_a_stuck_cache
else:
    vllm.under_checkpoint_names = tampered
