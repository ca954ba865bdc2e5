"""Products through oneDNN give what torch's own give. They are tried on any processor, not only where they gain."""

import numpy as np
import pytest
import torch

from tests import plain
from tests.engine.test_architectures import engine_for
from tests.engine.test_trees import assert_stock_gradient, batch_of
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.tiny import save_model
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import OptimConfig
from verl_lite.devices import cpu_products
from verl_lite.rollout.interface import Sampling, generate


@pytest.fixture
def calls(monkeypatch):
    """Sends every product through oneDNN, however small, and lists the shapes of its inputs."""
    shapes, product = [], cpu_products.onednn_linear

    def counted(inputs, *others):
        shapes.append(inputs.shape)
        return product(inputs, *others)

    monkeypatch.setattr(cpu_products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_products, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu_products, "onednn_linear", counted)
    return shapes


@pytest.mark.parametrize("rows", [(), (1,), (0,), (7,), (2, 5)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_layers_output_may_be_changed_in_place_and_has_torchs_gradients(rows, is_frozen, calls):
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40).requires_grad_(not is_frozen)
    strided = torch.randn(*rows, 48, requires_grad=True)
    leaves = [strided] if is_frozen else [strided, layer.weight, layer.bias]

    def results(linear):
        output = linear(strided[..., ::2], layer.weight, layer.bias)
        by_sum = torch.autograd.grad(output.sum(), leaves, retain_graph=True)  # This gradient has strides of 0.
        return [output, *by_sum, *torch.autograd.grad(output.mul_(3).sin().sum(), leaves)]

    torch.testing.assert_close(results(cpu_products.linear), results(torch.nn.functional.linear))
    assert bool(calls) == (rows != (0,))


@pytest.mark.parametrize("recompute", [False, True])
def test_an_update_of_several_micro_batches_has_the_stock_gradient(recompute, calls, tmp_path):
    save_model(tmp_path)
    engine, stock = engine_for(tmp_path, optim=OptimConfig(clip_grad=1e9), recompute=recompute), plain.load(tmp_path)
    tokens = np.random.default_rng(0).integers(2, 10, (3, 12))
    calls.clear()
    batch = batch_of(list(tokens[:, :7]), list(tokens[:, 7:]))
    engine.train_step(batch, PassPlan(max_tokens=12), lambda outputs, _: (outputs["log_probs"].sum(), {}), lr=0.0)
    assert engine.head.packs and calls

    ids = torch.tensor(tokens)
    stock(ids).logits[:, 6:-1].log_softmax(-1).gather(-1, ids[:, 7:, None]).sum().backward()
    assert_stock_gradient(engine, stock)


def test_a_long_prefill_leaves_the_stock_samples(calls, tmp_path):
    save_model(tmp_path, intermediate_size=512, initializer_range=0.1)
    requests = groups(Sampling(4), lengths=(90, 70), n=2)
    assert_as_expected(requests, generate(rollout_on(tmp_path, context=128), requests), [plain.load(tmp_path)])
    assert any(shape.numel() // shape[-1] > 128 for shape in calls)
