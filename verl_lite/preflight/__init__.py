"""Everything that can be checked before a worker exists. It loads no weights."""

from verl_lite.preflight.inputs import Inputs, check_inputs
from verl_lite.preflight.run import Preflight, run_preflight

__all__ = ["Inputs", "Preflight", "check_inputs", "run_preflight"]
