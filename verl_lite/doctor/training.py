"""One short training run, through the real trainer."""

import io
import json
import math
import time
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from verl_lite.config.plan import ROLLOUT
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.doctor.results import Result
from verl_lite.doctor.task import STEPS, any_score
from verl_lite.run import names
from verl_lite.trainer.ray_trainer import RayPPOTrainer

# The mean gap between the rollout's and the trainer's log-probs, after updates that move them by far more.
LARGEST_GAP = {"fp32": 0.005, "bf16": 0.05}


def installed_engines() -> list[str]:
    return ["hf", "vllm"] if find_spec("vllm") else ["hf"]


def check_training(config: Config, engine: str) -> Result:
    folder = Path(config.trainer.default_local_dir, engine)
    values: dict[str, object] = {f"{ROLLOUT}.name": engine, "trainer.default_local_dir": str(folder)}
    if engine == "vllm":
        # The run on the built-in engine has tried the trainer's compiled layers, and a small cache starts sooner.
        values |= {f"{ACTOR}.use_torch_compile": False, f"{ROLLOUT}.kv_cache_gb": 0.25}
        values[f"{ROLLOUT}.gpu_memory_utilization"] = 0.1 if config.trainer.device == "cpu" else 0.3
    start = time.monotonic()
    with redirect_stdout(io.StringIO()) as console:
        metrics = RayPPOTrainer(config.with_values(values), any_score).fit()
    name = f"Training with the {engine} rollout"
    gap = metrics["training/rollout_log_probs_diff_mean"]
    found = f"{STEPS} steps and a save in {time.monotonic() - start:.0f} s; the rollout's log-probs are {gap:.2g} off"
    if not (gap <= LARGEST_GAP[config.trainer.precision] and 0 < metrics["actor/grad_norm"] < math.inf):
        found += f", and the gradient's norm is {metrics['actor/grad_norm']:.2g}"
        return Result(name, "fail", found, "Please report this, with the file below.", console.getvalue())
    events = map(json.loads, (folder / names.EVENTS).read_text().splitlines())
    dropped = [event["message"] for event in events if " is off, so the run is slower" in event["message"]]
    if dropped:
        return Result(name, "fallback", "\n".join([found, *dropped]), details=console.getvalue())
    return Result(name, "pass", found, details=console.getvalue())
