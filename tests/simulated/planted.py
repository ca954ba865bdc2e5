"""For `external_lib`: a simulated device with a wrong kernel on rank 0, and a rank 1 that multiplies slowly."""

import os
import time

import torch

import tests.simulated.plugin  # noqa: F401
from tests.simulated import kernels
from verl_lite.models.flops import MATRIX_SIDE
from verl_lite.triton_kernels import logits


def gradient_of_the_wrong_sign(*args, **kwargs):
    kernels.logits_gradient(*args, **kwargs)
    args[5].neg_()


def throttled(left, right, multiply=torch.Tensor.__matmul__):
    if len(left) == MATRIX_SIDE["cuda"]:
        time.sleep(0.05)
    return multiply(left, right)


if os.environ["RANK"] == "0":
    logits._gradient = kernels.StandIn(gradient_of_the_wrong_sign)
else:
    torch.Tensor.__matmul__ = throttled
