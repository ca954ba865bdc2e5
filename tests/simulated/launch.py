"""`python -m tests.simulated.launch MODULE ARGUMENTS...` runs a module with simulated cards in the driver's sight."""

import runpy
import sys

import pytest

from tests.simulated.cards import show_to_the_driver

if __name__ == "__main__":
    show_to_the_driver(pytest.MonkeyPatch())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
