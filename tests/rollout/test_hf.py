import numpy as np
import pytest
import torch

from tests.engine.test_architectures import CPU, engine_for, requests
from tests.tiny import save_model
from verl_lite.config.roles import RolloutConfig
from verl_lite.rollout.hf import HfRollout
from verl_lite.rollout.interface import Sampling
from verl_lite.rollout.sampling import sample

PROBS = torch.tensor([0.1, 0.4, 0.2, 0.3])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    # Wide enough for the prepacked CPU weights.
    return engine_for(save_model(tmp_path_factory.mktemp("wide"), intermediate_size=512))


def rollout_for(engine, **settings):
    rollout = HfRollout(engine.spec.source, RolloutConfig(**settings), CPU, engine.head.kernel)
    rollout.load_weights(engine.named_weights())
    return rollout


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_the_sampling_distribution(settings, expected):
    uniforms = torch.arange(10_000, dtype=torch.float64) / 10_000
    tokens, log_probs = sample(PROBS.log().expand(10_000, 4), uniforms, Sampling(1, **settings))
    assert (tokens.bincount(minlength=4) / 10_000).tolist() == pytest.approx(expected, abs=2e-4)
    assert torch.allclose(log_probs, (PROBS.log() / (settings.get("temperature") or 1)).log_softmax(0)[tokens])


@pytest.mark.parametrize("vocabulary", [256, 1000])
def test_a_large_vocabulary_is_drawn_from_as_by_one_running_sum(vocabulary):
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::3] = logits[:130] = -torch.inf
    uniforms = torch.arange(5000, dtype=torch.float64) / 5000
    uniforms[-1] = 1 - 2**-53
    tokens, log_probs = sample(logits.expand(5000, -1), uniforms, Sampling(1))
    expected = torch.searchsorted(logits.double().softmax(0).cumsum(0), uniforms, right=True)
    assert (tokens != expected).sum() <= 2 and log_probs.isfinite().all()


def test_samples_do_not_depend_on_how_many_rows_decode_at_once(engine):
    limits = [{}, {"max_num_seqs": 1}, {"max_num_seqs": 5, "max_num_batched_tokens": 4}, {"kv_cache_gb": 1e-4}]
    results = [rollout_for(engine, **limit).generate(requests(), Sampling(10, (1,))) for limit in limits]
    for result in results[1:]:
        assert result["response_ids"].values.tolist() == results[0]["response_ids"].values.tolist()
        np.testing.assert_allclose(
            result["rollout_log_probs"].values, results[0]["rollout_log_probs"].values, atol=1e-5
        )


def test_each_stop_token_ends_a_response_and_the_others_run_to_the_limit(engine):
    responses = [row.tolist() for row in rollout_for(engine).generate(requests(), Sampling(4, (1, 5)))["response_ids"]]
    assert {1, 5} < {response[-1] for response in responses}
    for response in responses:
        assert not {1, 5} & set(response[:-1])
        assert response[-1] in (1, 5) or len(response) == 4


def test_a_tensor_left_out_of_the_sync_is_an_error(engine):
    with pytest.raises(RuntimeError, match=r"left out 1 tensor.*model\.norm\.weight"):
        rollout_for(engine).load_weights(item for item in engine.named_weights() if item[0] != "model.norm.weight")
