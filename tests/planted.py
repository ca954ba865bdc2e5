"""Faults for `actor_rollout_ref.model.external_lib=tests.planted`.

The file `<run folder>/plant.json` says {"method", "call", "rank", "fault", "times"}: which call of which
method (see the end of this file) goes wrong on which rank, and how many times in all.
"""

import json
import math
import os
import signal
import time
from collections import Counter
from functools import wraps
from pathlib import Path

import torch

from verl_lite.engine import expert_parallel
from verl_lite.engine.engine import Engine
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.workers.actor import Actor
from verl_lite.workers.link import Link
from verl_lite.workers.rollout import Rollout
from verl_lite.workers.sync import WeightReceiver, WeightSender

state = {}


def plant(folder, fault, method="train_step", call=1, rank=0, times=1):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "plant.json").write_text(json.dumps(locals(), default=str))
    return "actor_rollout_ref.model.external_lib=tests.planted"


def _is_due(method):
    file = Path(state["folder"], "plant.json")
    if not file.exists():
        return None
    wish = json.loads(file.read_text())
    state["calls"][method] += 1
    here = (wish["method"], wish["rank"]) == (method, int(os.environ["RANK"]))
    if not here or state["calls"][method] < wish["call"] or not wish["times"]:
        return None
    draft = file.with_suffix(".part")
    draft.write_text(json.dumps(wish | {"times": wish["times"] - 1}))
    draft.replace(file)
    return wish["fault"]


def _with_faults(owner, method, name):
    original = getattr(owner, method)

    @wraps(original)
    def faulty(instance, *args, **kwargs):
        side = ("received " if instance._member else "sent ") if owner is Link else ""
        fault = _is_due(side + name)
        if fault == "inf":
            batch, plan, loss_fn, *rest = args
            args = (batch, plan, lambda *given: (loss_fn(*given)[0] * math.inf, loss_fn(*given)[1]), *rest)
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "kill afterwards":
            original(instance, *args, **kwargs)
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "sleep":
            time.sleep(600)
        elif fault == "slow":
            time.sleep(1)
        elif fault == "disk full":
            raise OSError(28, "No space left on device")
        elif fault == "out of memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        return original(instance, *args, **kwargs)

    setattr(owner, method, faulty)


def _follow_the_run():
    """Warm workers import this module once, and build new roles for each run."""
    build_engine, construct = Actor.build_engine, Rollout.__init__

    def note(config):
        state.update(folder=config.trainer.default_local_dir, calls=Counter())

    def building_an_actor(actor, **spec):
        note(actor.config)
        return build_engine(actor, **spec)

    def building_a_rollout(rollout, config, plan, source):
        if plan.rollout.is_separate:
            note(config)
        construct(rollout, config, plan, source)

    Actor.build_engine, Rollout.__init__ = building_an_actor, building_a_rollout


if "RANK" in os.environ:
    _follow_the_run()
    for name in ("train_step", "forward", "save"):
        _with_faults(Engine, name, name)
    _with_faults(expert_parallel, "plan_exchange", "exchange")
    _with_faults(HfRollout, "step", "decode")
    _with_faults(WeightReceiver, "receive", "receive")
    _with_faults(WeightSender, "send", "send")
    _with_faults(Link, "broadcast", "bucket")
