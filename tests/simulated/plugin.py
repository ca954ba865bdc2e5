"""Importing this makes the process believe that it has a GPU. It is no GPU, and says nothing of speed.

    python -m tests.simulated.launch verl_lite.main_ppo actor_rollout_ref.model.external_lib=tests.simulated.plugin ...

Tensors stay on the CPU and claim to be on `cuda`. It raises where CUDA would, or would race: on mixed devices, on
`.numpy()`, on a wait or an unpinned copy during a capture, on a tensor that is used across streams with no wait, and
when the card's memory is full. gloo stands for NCCL. Dynamo traces compiled code for CUDA, and its graph then runs
operator by operator, without Inductor.
"""

import torch._dynamo  # It must see the real `torch.cuda` as it is imported.
import torch.distributed.fsdp  # noqa: F401

from tests.simulated import kernels, runtime, tensors
from tests.simulated.operators import SimulatedDevice
from verl_lite.devices import compiler
from verl_lite.doctor import ranks
from verl_lite.models import flops

runtime.install()
tensors.install()
kernels.install()
compiler.BACKEND = "eager"
# The host does the device's work, so measurements get small sizes. What they find means nothing.
ranks.MESSAGE_BYTES["cuda"] = ranks.MESSAGE_BYTES["cpu"]
flops.MATRIX_SIDE["cuda"] = 256
SimulatedDevice().__enter__()
