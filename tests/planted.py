"""Faults for `actor_rollout_ref.model.external_lib=tests.planted`.

The file `<run folder>/plant.json` says {"method", "call", "rank", "fault", "times"}: which call of which
`Engine` method goes wrong on which rank, and how many times in all.
"""

import json
import math
import os
import signal
import time
from collections import Counter
from pathlib import Path

import torch

from verl_lite.engine.engine import Engine
from verl_lite.workers.actor import Actor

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


def _with_faults(method):
    original = getattr(Engine, method)

    def faulty(engine, *args, **kwargs):
        fault = _is_due(method)
        if fault == "inf":
            batch, plan, loss_fn, *rest = args
            args = (batch, plan, lambda *given: (loss_fn(*given)[0] * math.inf, loss_fn(*given)[1]), *rest)
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "kill afterwards":
            original(engine, *args, **kwargs)
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "sleep":
            time.sleep(600)
        elif fault == "disk full":
            raise OSError(28, "No space left on device")
        elif fault == "out of memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        return original(engine, *args, **kwargs)

    setattr(Engine, method, faulty)


def _follow_the_run():
    """This module is imported while the first actor is built; warm workers build one for each run."""
    build_engine = Actor.build_engine

    def noting(actor, **spec):
        state.update(folder=actor.config.trainer.default_local_dir, calls=Counter())
        return build_engine(actor, **spec)

    Actor.build_engine = noting


if "RANK" in os.environ:
    _follow_the_run()
    for name in ("train_step", "forward", "save"):
        _with_faults(name)
