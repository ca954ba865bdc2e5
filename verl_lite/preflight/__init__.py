"""Everything that can be checked before a worker exists. It loads no weights."""

from verl_lite.preflight.inputs import load_inputs
from verl_lite.preflight.run import Preflight, run_preflight
from verl_lite.run.context import Inputs

__all__ = ["Inputs", "Preflight", "load_inputs", "run_preflight"]
