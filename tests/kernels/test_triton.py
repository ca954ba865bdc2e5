"""Every Triton kernel against plain torch in fp64."""

from types import SimpleNamespace

import pytest
import torch

from tests.engine.test_kernels import lay_out
from tests.kernels.devices import half_precision, on_each_device
from verl_lite.attention import kernels
from verl_lite.attention.segments import Segments
from verl_lite.attention.varlen import AttentionOptions, soft_cap
from verl_lite.devices.fast_path import relative_gap
from verl_lite.engine.logits import LogitOptions, read_hidden_states, read_logits
from verl_lite.rollout.hf.kv_pool import LayerCache
from verl_lite.rollout.hf.pool_attention import TorchAttention, TritonAttention

pytestmark = on_each_device
SINKS = {"sinks": True}
# Head size, query heads, KV heads, the options of attention, and whether it is in half precision.
SHAPES = [
    (64, 7, 1, {}, False),
    (64, 4, 2, {}, True),
    (80, 2, 2, {"window": 1}, False),
    (96, 2, 1, {"window": 70}, True),
    (128, 4, 2, {"window": 13, "softcap": 3.0}, False),
    (256, 2, 1, {"softcap": 50.0}, True),
    (256, 1, 1, {"window": 33, "softcap": 2.0}, False),
    (64, 4, 2, {"window": 13} | SINKS, False),
    (192, 2, 2, SINKS, True),
    (128, 2, 1, {"window": 24, "chunked": True}, False),
]
for_each_shape = pytest.mark.parametrize(("size", "heads", "kv_heads", "traits", "half"), SHAPES)


def options_with(traits, sinks):
    return AttentionOptions(0.2, **traits | {"sinks": sinks if "sinks" in traits else None})


def within_window(query_at, key_at, traits):
    window = traits.get("window", 10**6)
    return query_at // window == key_at // window if traits.get("chunked") else query_at - key_at < window


def written_out(query, key, value, visible, options):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = soft_cap(torch.einsum("qhd,khd->hqk", query, key) * options.scale, options.softcap)
    weights, sunk = scores.masked_fill(~visible, -torch.inf).exp(), 0
    if options.sinks is not None:
        sunk = options.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sunk), value)


def assert_close(ours, expected, half):
    for one, other in zip(ours, expected, strict=True):
        # A window of 1 gives some gradients that are exactly 0.
        assert (one.cpu().double() - other).norm() <= (2e-2 if half else 1e-5) * (
            other.norm() + other.numel() ** 0.5 / 10
        )


@for_each_shape
def test_packed_attention_and_its_gradients(device, size, heads, kv_heads, traits, half):
    torch.manual_seed(0)
    layout, visible = lay_out([[67, 1, 131, [5, 2, [3, 9]]], [1], [65], [1, 2, 3]])
    segments = Segments(layout.query_lengths, device, layout.prefixes)
    visible &= within_window(layout.positions[:, None], layout.positions, traits)
    dtype = half_precision(device) if half else torch.float32
    *inputs, upstream = (torch.randn(len(visible), n, size, dtype=dtype) for n in (heads, kv_heads, kv_heads, heads))
    inputs += [3 + torch.randn(heads, dtype=dtype)] * ("sinks" in traits)
    exact, given = ([tensor.to(to, copy=True).requires_grad_() for tensor in inputs] for to in (torch.float64, device))
    ours = kernels.triton_flash(*given[:3], segments, options_with(traits, given[-1]))
    expected = written_out(*exact[:3], visible, options_with(traits, exact[-1]))
    assert_close(
        [ours, *torch.autograd.grad(ours, given, upstream.to(device))],
        [expected, *torch.autograd.grad(expected, exact, upstream.double())],
        half,
    )


@for_each_shape
@pytest.mark.parametrize(("kernel", "programs"), [(TritonAttention, 1), (TritonAttention, 40), (TorchAttention, 0)])
def test_paged_attention(device, size, heads, kv_heads, traits, half, kernel, programs, monkeypatch):
    """The first two rows share a prompt. The pool holds NaN wherever no row has written."""
    monkeypatch.setattr("verl_lite.triton_kernels.paged_attention.ENOUGH_PROGRAMS", programs)
    torch.manual_seed(0)
    lengths, shared, seats = [131, 38, 1, 64, 65], [37, 37, 0, 5, 64], [3, 0, 5, 1, 2]
    if kernel is TritonAttention:
        lengths, shared, seats = [*lengths, 0], [*shared, 0], [*seats, 3]
    dtype = half_precision(device) if half else torch.float32
    sinks = 3 + torch.randn(heads, dtype=dtype)
    options = options_with(traits, sinks.to(device))
    table = torch.randperm(6 * 140).view(6, 140).int()
    table[0, :37] = table[3, :37]
    query, *new = (torch.randn(len(seats), count, size, dtype=dtype) for count in (heads, kv_heads, kv_heads))
    pool = torch.full((2, 6 * 140, kv_heads, size), torch.nan, dtype=dtype)
    for seat, length in zip(seats[:5], lengths, strict=False):
        pool[:, table[seat, : length - 1]] = torch.randn(2, length - 1, kv_heads, size, dtype=dtype)
    cache = LayerCache(*(tensor.to(device) for tensor in new))
    cache.keys, cache.values = pool.to(device)
    cache.resize(6 * 140)

    plan = kernel(table.to(device), *(torch.tensor(column, device=device) for column in (seats, lengths, shared)))
    ours = plan.attend(SimpleNamespace(layer_cache=cache), *(tensor.to(device) for tensor in (query, *new)), options)

    expected = torch.zeros_like(query, dtype=torch.float64)
    for row, (seat, length) in enumerate(zip(seats[:5], lengths, strict=False)):
        pool[0, table[seat, length - 1]], pool[1, table[seat, length - 1]] = new[0][row], new[1][row]
        key, value = pool[:, table[seat, :length]].double()
        visible = within_window(length - 1, torch.arange(length), traits)
        expected[row] = written_out(
            query[row, None].double(), key, value, visible, options_with(traits, sinks.double())
        )[0]
    assert_close(ours, expected, half)
    torch.testing.assert_close(torch.stack([cache.keys, cache.values]).cpu(), pool, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("vocabulary", "chunk"), [(101, 7 * 32), (9001, 10**6), (9001, 7 * 4096)])
@pytest.mark.parametrize(("temperature", "softcap", "offset"), [(1.0, None, 0), (0.3, None, -80), (1.7, 2.5, 0)])
@pytest.mark.parametrize("entropy", ["none", "value", "gradient"])
def test_log_probs_entropy_and_their_gradients(device, vocabulary, chunk, temperature, softcap, offset, entropy):
    """The offset puts every logit far below 0, where an unshifted exp gives 0."""
    torch.manual_seed(0)
    inputs = [torch.randn(7, 8), torch.randn(vocabulary, 8), torch.randn(vocabulary) + offset]
    targets = torch.tensor([0, 31, 32, 4095, 4096, 8192, -1]) % vocabulary
    exact, given = ([tensor.to(to, copy=True).requires_grad_() for tensor in inputs] for to in (torch.float64, device))
    options = LogitOptions(temperature, entropy, softcap, chunk, use_triton=True)
    ours = read_hidden_states(*given, targets.to(device), options)
    expected = read_logits(soft_cap(exact[0] @ exact[1].T + exact[2], softcap), targets, temperature, entropy)
    upstream = {name: torch.randn(7) for name in expected}

    def with_gradients(outputs, inputs):
        total = sum((outputs[name].cpu() * upstream[name]).sum() for name in outputs)
        return [tensor.cpu() for tensor in (*outputs.values(), *torch.autograd.grad(total, inputs))]

    for one, other in zip(with_gradients(ours, given), with_gradients(expected, exact), strict=True):
        assert relative_gap([one], [other]) < 1e-4


def test_a_rank_with_no_response_tokens_has_a_gradient_of_zero(device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((0, 8), (101, 8))]
    options = LogitOptions(1.0, "gradient", None, 16, use_triton=True)
    outputs = read_hidden_states(*inputs, None, torch.arange(0, device=device), options)
    assert not any(gradient.any() for gradient in torch.autograd.grad(sum(outputs.values()).sum(), inputs))
