"""The CPU kernels against attention written out with a full mask."""

import pytest
import torch

from verl_lite.attention import kernels
from verl_lite.attention.cpu import WORTH_HALVING
from verl_lite.attention.segments import Segments

CPU = torch.device("cpu")
LONG = 2 * WORTH_HALVING + 89
# Each group is a prompt's length, and then its responses'. A response may be such a group again.
LAYOUTS = {
    "one token": [[1]],
    "separate sequences": [[5], [LONG], [1]],
    "shared prompts": [[7, 3, 1, 9], [4], [1, 2, 2]],
    "long prompt and response": [[LONG, 5, WORTH_HALVING + 1], [3, 2]],
    "a tree": [[7, [WORTH_HALVING + 3, [1, 4, 2], 6], 5, [2, 3]], [2]],
}


def lay_out(groups):
    lengths, prefixes = [], []

    def add(tree, prefix):
        length, *children = tree if isinstance(tree, list) else [tree]
        run = range(sum(lengths), sum(lengths) + length)
        lengths.append(length)
        prefixes.append(prefix)
        for child in children:
            add(child, run)

    for group in groups:
        add(group, range(0))
    visible = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths)).bool()
    for rows, prefix in zip(visible.split(lengths), prefixes, strict=True):
        if prefix:
            rows |= visible[prefix[-1]].clone()
    return Segments(lengths, CPU, prefixes), visible


def written_out(query, key, value, visible, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(scale).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)


@pytest.mark.parametrize("kernel", [kernels.cpu_flash, kernels.sdpa])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_gradients(kernel, dtype, tolerance, kv_heads, layout):
    segments, visible = lay_out(LAYOUTS[layout])
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(len(visible), heads, 16, dtype=dtype) for heads in (6, kv_heads, kv_heads, 6))
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    ours = kernel(*(tensor.requires_grad_() for tensor in inputs), segments, kernels.AttentionOptions(0.4))
    expected = written_out(*exact, visible, 0.4)
    torch.testing.assert_close(
        [tensor.double() for tensor in (ours, *torch.autograd.grad(ours, inputs, upstream))],
        [expected, *torch.autograd.grad(expected, exact, upstream.double())],
        atol=tolerance,
        rtol=tolerance,
    )


def test_a_cpu_gets_the_flash_kernel_only_while_torch_has_its_operator(monkeypatch):
    with torch.inference_mode():  # The rollout chooses in this mode.
        assert kernels.choose_kernel(CPU, torch.float32, kernels.AttentionTraits(64)) is kernels.cpu_flash
    monkeypatch.setattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)
    assert kernels.choose_kernel(CPU, torch.float32, kernels.AttentionTraits(64)) is kernels.sdpa
