"""`count_decoding MODEL` prints the host's cost of decoding as JSON. It runs on this code and on release 1.

The model has its real depth and no width, so what remains is the work that a GPU would leave to the host. A captured
step is a recording here, and the time of replaying it is the device's.
"""

import json
import sys
import time

import numpy as np
import torch

from tests import plain
from tests.kernels.recording import Waits, record
from verl_lite.batch import Context
from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.rollout import interface
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.triton_kernels import paged_attention

CPU, FEW, MANY, GROUP, SHORT, LONG = torch.device("cpu"), 8, 512, 8, 16, 80
on_device = [0.0]


def capture(step):
    replay = record(step)

    def launch():
        start = time.process_time()
        with torch._C.DisableTorchFunction():
            replay()
        on_device[0] += time.process_time() - start

    return launch


def generator(path):
    """A function from prompts and a length to the responses."""
    source, config = PretrainedConfig(path=path), RolloutConfig(max_num_seqs=MANY)
    weights = [(name, weight.detach()) for name, weight in plain.load(path).named_parameters()]
    paged_attention.attend = lambda query, *_: query.clone()  # It runs only inside the graph.
    rollout = HfRollout(source, config, CPU, 2 * LONG, weights)
    rollout.decoder.capture = capture
    rollout.decoder.triton.enabled = rollout.decoder.graphs.enabled = True
    # On a GPU, the library's kernel takes all the prompts in one call.
    rollout.decoder.prefill_kernel = lambda query, *_: query.clone()
    return lambda prompts, length: interface.generate(
        rollout,
        [
            interface.Request(row, Context(prompt), interface.Sampling(length), row)
            for row, prompt in enumerate(prompts)
        ],
    )


def main(path):
    torch.set_num_threads(1)
    generate = generator(path)
    prompts = np.random.default_rng(0).integers(16, size=(MANY // GROUP, 8)).repeat(GROUP, 0)

    def host_ms(rows, length):
        seconds = []
        for _ in range(4):
            start = time.process_time() - on_device[0]
            generate(prompts[:rows], length)
            seconds.append(time.process_time() - on_device[0] - start)
        return min(seconds) * 1000

    few, many = ((host_ms(rows, LONG) - host_ms(rows, SHORT)) / (LONG - SHORT) for rows in (FEW, MANY))
    fixed = max(0, host_ms(MANY, SHORT) - SHORT * many)
    with Waits() as waits:
        generate(prompts, LONG)
    print(json.dumps({"few": few, "many": many, "fixed": fixed, "waits": waits.count / LONG}))


if __name__ == "__main__":
    main(sys.argv[1])
