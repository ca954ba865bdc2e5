"""`--multirun`: plans a sweep, checks every run, trains them one after another, and sums them up."""

from verl_lite.cli.sweep.checks import check_sweep
from verl_lite.cli.sweep.launch import run_sweep
from verl_lite.cli.sweep.plan import plan_sweep

__all__ = ["check_sweep", "plan_sweep", "run_sweep"]
