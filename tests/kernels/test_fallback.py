"""A fast path that raises, does not build or disagrees is dropped with one warning, and changes no result."""

import sys
import time
from functools import partial
from itertools import count

import pytest
import torch

from tests import plain
from tests.kernels.recording import record
from tests.kernels.test_compile import batch_of
from tests.rollout.engines import CPU, assert_as_expected, groups, rollout_on
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.devices import compiler
from verl_lite.devices.fast_path import FastPath
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import Sampling, generate
from verl_lite.utils import progress

pytestmark = pytest.mark.kernels
KERNELS = "verl_lite.triton_kernels"
DISAGREES, RAISES = "differs from the plain path", "planted"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "BACKEND", "eager")
    monkeypatch.setattr(f"{KERNELS}.paged_attention.MOST_SPLITS", 1)


def raising(*_):
    raise RuntimeError("planted")


def miscompiling(graph, _):
    return lambda *inputs: [out * 2 if out.is_floating_point() else out for out in graph(*inputs)]


def failing_from_call(first, function):
    calls = count(1)
    return lambda *args: (raising if next(calls) >= first else function)(*args)


def warned(caplog):
    return [(message.partition(" is off")[0], message) for message in caplog.messages if " is off" in message]


def gradient_norm(tiny, **fast):
    spec = EngineSpec(PolicyHead, ModelConfig(path=str(tiny.model)), CPU, torch.float32, optim=OptimConfig(), **fast)
    engine, loss = Engine(spec), lambda outputs, _: (outputs["log_probs"].sum(), {})
    return engine.train_step(batch_of(5, 9), PassPlan(max_rows=1), loss, lr=0.0).meta["grad_norm"]


@pytest.mark.parametrize(
    ("target", "fault", "name", "cause"),
    [
        (f"{KERNELS}.packed_attention.forward", raising, "attention in training", RAISES),
        (f"{KERNELS}.packed_attention.backward", lambda _, *inputs: [t * 1 for t in inputs[:3]], "training", DISAGREES),
        (f"{KERNELS}.logits.accumulate", raising, "log-probs", RAISES),
        (f"{KERNELS}.logits.gradient", lambda logits, *_: logits * torch.nan, "log-probs", DISAGREES),
        ("verl_lite.devices.compiler.BACKEND", raising, "torch.compile", RAISES),
        ("verl_lite.devices.compiler.BACKEND", miscompiling, "torch.compile", DISAGREES),
    ],
)
def test_in_training(target, fault, name, cause, tiny, monkeypatch, caplog):
    monkeypatch.setattr(target, fault)
    assert gradient_norm(tiny, use_triton=True, compile=True) == pytest.approx(gradient_norm(tiny), rel=1e-4)
    ((path, message),) = warned(caplog)
    assert name in path and cause in message


def test_a_compiled_layer_that_fails_in_the_middle_of_an_update(tiny, monkeypatch, caplog):
    """The trial makes six calls, so this is the second layer of the first micro-batch. The first is recomputed."""
    compiled, calls = compiler.compile_whole, count(1)

    def failing_once(function):
        graph = compiled(function)
        return lambda *args, **kwargs: raising() if next(calls) == 8 else graph(*args, **kwargs)

    monkeypatch.setattr("verl_lite.engine.layer_runner.compile_whole", failing_once)
    assert gradient_norm(tiny, compile=True, recompute=True) == pytest.approx(gradient_norm(tiny), rel=1e-4)
    assert len(warned(caplog)) == 1 and next(calls) == 10


def test_without_triton(tiny, monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith(f"{KERNELS}.")]:
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(name)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert gradient_norm(tiny, use_triton=True) == gradient_norm(tiny)
    assert rollout_on(tiny.model, FastPaths(True, True, record)).fast_paths == []
    assert ["ModuleNotFoundError" in message for _, message in warned(caplog)] == [True] * 3


ALL = ["Triton attention", "compiled layers", "compiled sampling", "CUDA graphs"]


@pytest.mark.parametrize(
    ("target", "fault", "left", "cause"),
    [
        (f"{KERNELS}.paged_attention.attend", raising, [], RAISES),
        (f"{KERNELS}.paged_attention.attend", lambda query, *_: query * 1, [], DISAGREES),
        ("verl_lite.devices.compiler.BACKEND", raising, ALL[:1], RAISES),
        ("verl_lite.devices.compiler.BACKEND", miscompiling, ALL[:1], DISAGREES),
    ],
)
def test_in_decoding(target, fault, left, cause, tiny, monkeypatch, caplog):
    monkeypatch.setattr(target, fault)
    rollout, requests = rollout_on(tiny.model, FastPaths(True, True)), groups(Sampling(3), lengths=[4])
    assert_as_expected(requests, generate(rollout, requests), [plain.load(tiny.model)])
    assert rollout.fast_paths == left
    assert [cause in message for _, message in warned(caplog)] == [True] * (2 if left else 1)


@pytest.mark.parametrize(
    ("capture", "cause"),
    [
        pytest.param(raising, RAISES, id="at the capture"),
        pytest.param(lambda step: lambda: None, DISAGREES, id="a graph that does nothing"),
        pytest.param(
            lambda step: partial(step.args[0].outputs.fill_, -1), "drew no token", id="one that ends every row"
        ),
        pytest.param(lambda step: failing_from_call(5, record(step)), RAISES, id="in a later burst"),
    ],
)
def test_a_graph(capture, cause, tiny, caplog):
    rollout, requests = rollout_on(tiny.model, FastPaths(True, False, capture)), groups(Sampling(3), lengths=[4])
    assert_as_expected(requests, generate(rollout, requests), [plain.load(tiny.model)])
    ((path, message),) = warned(caplog)
    assert "CUDA graph" in path and cause in message and rollout.fast_paths == ALL[:1]


def test_an_error_that_the_plain_path_would_share_is_not_swallowed():
    path = FastPath("The kernel", True, "some.key=false")
    with pytest.raises(torch.AcceleratorError, match=r"(?s)illegal memory access.*Try some.key=false"), path.attempt():
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(torch.distributed.DistBackendError), path.attempt():
        raise torch.distributed.DistBackendError("NCCL error")


def test_compiling_counts_as_progress_while_it_lasts(monkeypatch):
    reports = []
    monkeypatch.setattr(progress, "report_progress", lambda: reports.append(1))

    def slow_backend(graph, _):
        deadline = time.monotonic() + 30
        while len(reports) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
        return graph

    monkeypatch.setattr(compiler, "BACKEND", slow_backend)
    compiler.compile_whole(lambda tensor: tensor + 1)(torch.ones(1))
    time.sleep(0.3)
    seen = len(reports)
    time.sleep(0.6)
    assert len(reports) == seen >= 3
