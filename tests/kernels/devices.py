"""Each test here runs under Triton's interpreter in `make test-kernels`, and on a real GPU in `make test-gpu`."""

import pytest
import torch

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device is visible")]
on_each_device = pytest.mark.parametrize(
    "device", [pytest.param(CPU, marks=pytest.mark.kernels, id="cpu"), pytest.param(CUDA, marks=ON_A_GPU, id="cuda")]
)


def half_precision(device):
    """The interpreter computes with numpy, which has no bf16."""
    return torch.bfloat16 if device == CUDA else torch.float16
