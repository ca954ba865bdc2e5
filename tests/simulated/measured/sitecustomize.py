"""On PYTHONPATH, it measures every process's coverage. Workers are killed at the end, so it saves as it goes."""

import atexit
import os
import threading
import time

import coverage

measurement = coverage.Coverage(
    data_file=os.environ["CUDA_COVERAGE_DATA"], data_suffix=True, include=["*/verl_lite/*"], config_file=False
)
measurement.set_option("run:disable_warnings", ["no-data-collected"])


def save_meanwhile():
    while True:
        time.sleep(0.3)
        measurement.save()


threading.Thread(target=save_meanwhile, name="coverage", daemon=True).start()
atexit.register(measurement.save)
measurement.start()
