"""Builds the built-in rollout on a stock model, and draws from that model with no engine at all."""

import numpy as np
import torch

from tests import plain
from verl_lite.batch import Context
from verl_lite.config.roles import ModelConfig, RolloutConfig
from verl_lite.models.weights import state_of
from verl_lite.rollout.hf.engine import PLAIN, HfRollout
from verl_lite.rollout.interface import Request

CPU = torch.device("cpu")


def weights_of(model, device=CPU, dtype=torch.float32):
    return [(name, weight.detach().to(device, dtype)) for name, weight in state_of(model).items()]


def rollout_on(folder, fast_paths=PLAIN, device=CPU, dtype=torch.float32, context=64, packs=True, **settings):
    weights, source = weights_of(plain.load(folder), device, dtype), ModelConfig(path=str(folder))
    return HfRollout(source, RolloutConfig(**settings), device, context, weights, packs, fast_paths)


def groups(sampling, lengths=(7, 1, 3, 12), n=3):
    prompts = [np.random.default_rng(length).integers(2, 10, length) for length in lengths for _ in range(n)]
    return [Request(row, Context(prompt), sampling, 100 + row) for row, prompt in enumerate(prompts)]


def tokens_of(completions):
    return {completion.id: completion.tokens.tolist() for completion in completions}


def drain(engine):
    completions = []
    while engine.unfinished:
        completions += engine.step()
    return completions


@torch.no_grad()
def expected_draws(request, model_for_token):
    """A request's nth token is the inverse CDF at the nth number of its seed's stream. Returns log-probs too."""
    sampling, stream, tokens, log_probs = request.sampling, np.random.default_rng(request.seed), [], []
    while len(tokens) < sampling.max_tokens and not set(tokens) & set(sampling.stop_tokens):
        logits = model_for_token(len(tokens))(torch.tensor([[*request.prompt.tokens, *tokens]])).logits[0, -1]
        probs = (logits.double() / (sampling.temperature or 1)).softmax(0)
        kept = probs * (probs >= probs.topk(sampling.top_k or len(probs)).values[-1])
        drawn = torch.searchsorted(kept.cumsum(0), stream.random() * kept.sum(), right=True)
        tokens.append(int(drawn if sampling.temperature else probs.argmax()))
        log_probs.append(probs[tokens[-1]].log().item())
    return tokens, log_probs


def assert_as_expected(requests, completions, models):
    """`models` has the stock model for each version of the weights."""
    assert sorted(one.id for one in completions) == sorted(request.id for request in requests)
    by_id = {request.id: request for request in requests}
    for one in completions:
        request, versions = by_id[one.id], [*one.columns["rollout_versions"], *[0] * by_id[one.id].sampling.max_tokens]
        tokens, log_probs = expected_draws(request, lambda at, versions=versions: models[versions[at]])
        end = len(one.tokens) if one.finish_reason == "abort" else None
        assert one.tokens.tolist() == tokens[:end]
        np.testing.assert_allclose(one.columns["rollout_log_probs"], log_probs[:end], atol=1e-4)
        if end is None:
            assert one.finish_reason == ("stop" if tokens[-1] in request.sampling.stop_tokens else "length")
