"""The chunked softmax against autograd on whole logits."""

import pytest
import torch
from torch.distributions import Categorical

from tests.engine.test_architectures import CPU, requests
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.engine.logits import CHUNKS_KEPT, LogitOptions, read_hidden_states

TOKENS, WIDTH, VOCABULARY = 12, 8, 101


def output_layer(tokens=TOKENS, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(tokens, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("chunk", [1, 4 * TOKENS, 10**6])
@pytest.mark.parametrize(("temperature", "cap", "offset"), [(1.0, None, 0), (0.3, None, -80), (1.7, 2.5, 0)])
@pytest.mark.parametrize("entropy", ["none", "value", "gradient"])
def test_values_and_gradients(chunk, temperature, cap, offset, entropy):
    """The offset puts every logit far below 0, where an unshifted exp gives 0."""
    hidden, weight, bias = inputs = output_layer()
    targets = torch.tensor([0, VOCABULARY - 1, *range(3, 3 + TOKENS - 2)])
    ours = read_hidden_states(hidden, weight, bias + offset, targets, LogitOptions(temperature, entropy, cap, chunk))

    logits = hidden.double() @ weight.double().T + bias + offset
    exact = Categorical(logits=((logits / cap).tanh() * cap if cap else logits) / temperature)
    expected = {"log_probs": exact.log_prob(targets)}
    if entropy != "none":
        expected["entropy"] = exact.entropy() if entropy == "gradient" else exact.entropy().detach()
    upstream = {name: torch.randn(TOKENS) for name in expected}
    gradients = [
        torch.autograd.grad(sum((outputs[name] * upstream[name]).sum() for name in outputs), inputs)
        for outputs in (ours, expected)
    ]
    torch.testing.assert_close([ours, gradients[0]], [expected, gradients[1]], atol=2e-4, rtol=1e-5, check_dtype=False)


def test_bf16_weights_give_fp32_log_probs_and_nearly_the_fp32_gradient():
    inputs, targets, how = (
        output_layer(dtype=torch.bfloat16),
        torch.arange(TOKENS),
        LogitOptions(1.0, "none", None, 100),
    )
    low, high = (
        read_hidden_states(*(tensor.to(dtype) for tensor in inputs), targets, how)["log_probs"]
        for dtype in (torch.bfloat16, torch.float32)
    )
    torch.testing.assert_close(low, high, atol=0.06, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), inputs) for one in (low, high)), atol=0.06, rtol=0.02)


def test_a_rank_with_no_response_tokens_has_a_gradient_of_zero():
    inputs = output_layer(tokens=0)
    outputs = read_hidden_states(*inputs, torch.arange(0), LogitOptions(1.0, "gradient", None, 16))
    assert not any(gradient.any() for gradient in torch.autograd.grad(sum(outputs.values()).sum(), inputs))


def test_the_backward_pass_keeps_only_a_few_chunks():
    how = LogitOptions(1.0, "gradient", None, 2 * TOKENS)
    log_probs = read_hidden_states(*output_layer(), torch.arange(TOKENS), how)["log_probs"]
    saved = log_probs.grad_fn.saved_tensors
    assert [tensor.shape for tensor in saved[1:] if tensor.ndim == 2] == [(VOCABULARY, WIDTH), (TOKENS, 4)] + [
        (TOKENS, 2)
    ] * CHUNKS_KEPT


def test_an_adapter_on_the_output_layer_is_trained_as_in_the_stock_forward(tiny):
    source = ModelConfig(path=str(tiny.model), lora_rank=4, target_modules=["lm_head", "v_proj"])
    batch = requests()
    batch = batch.select("prefix", "prompt_ids").with_columns(response_ids=batch["prompt_ids"])

    def two_updates(packs):
        engine = Engine(EngineSpec(PolicyHead, source, CPU, torch.float32, optim=OptimConfig()))
        assert engine.head.packs
        if not packs:
            engine.head.layout, engine.head.reads_hidden_states = "single", False
            engine.head.model.set_attn_implementation("eager")
        for _ in range(2):
            engine.train_step(batch, PassPlan(max_tokens=99), lambda outputs, _: (outputs["log_probs"].sum(), {}), 0.01)
        return engine.trained

    ours = two_updates(packs=True)
    assert ours["lm_head.lora_B.default.weight"].any()
    torch.testing.assert_close(ours, two_updates(packs=False), atol=1e-4, rtol=0)
