import numpy as np
import pytest
import torch

from verl_lite.rollout.hf.sampling import candidates_for, sample
from verl_lite.rollout.interface import KEPT_IDS, LOG_PROBS, Sampling
from verl_lite.rollout.truncation import Likeliest, truncated_columns

PROBS = torch.tensor([0.1, 0.4, 0.2, 0.3])
CASES = [
    ((1.0, 0, 1.0), [0.1, 0.4, 0.2, 0.3]),
    ((0.5, 0, 1.0), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ((0.0, 0, 1.0), [0, 1, 0, 0]),
    ((1.0, 2, 1.0), [0, 4 / 7, 0, 3 / 7]),
    ((1.0, 0, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ((1.0, 3, 0.75), [0, 4 / 7, 0, 3 / 7]),
]


def draw(logits, uniforms, settings):
    """`settings` has a temperature, a top-k and a top-p for each row."""
    temperature, top_k, top_p = (torch.tensor(column) for column in zip(*settings, strict=True))
    candidates = candidates_for(np.asarray(top_k), np.asarray(top_p))
    return sample(logits.expand(len(uniforms), -1), uniforms, temperature, top_k, top_p, candidates)


@pytest.mark.parametrize("beside", [None, *(settings for settings, _ in CASES)])
@pytest.mark.parametrize(("settings", "expected"), CASES)
def test_the_sampling_distribution_whatever_else_is_in_the_batch(settings, expected, beside):
    rows = [settings] * 10_000 + [beside or settings]
    uniforms = torch.arange(10_001, dtype=torch.float64) / 10_000
    tokens, log_probs = (column[:-1] for column in draw(PROBS.log(), uniforms, rows))
    assert (tokens.bincount(minlength=4) / 10_000).tolist() == pytest.approx(expected, abs=2e-4)
    assert torch.allclose(log_probs, (PROBS.log() / (settings[0] or 1)).log_softmax(0)[tokens])


@pytest.mark.parametrize("vocabulary", [256, 1000])
def test_a_large_vocabulary_is_drawn_from_as_by_one_running_sum(vocabulary):
    logits = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::3] = logits[:130] = -torch.inf
    uniforms = torch.arange(5000, dtype=torch.float64) / 5000
    uniforms[-1] = 1 - 2**-53
    tokens, log_probs = draw(logits, uniforms, [(1.0, 0, 1.0)] * 5000)
    expected = torch.searchsorted(logits.double().softmax(0).cumsum(0), uniforms, right=True)
    assert (tokens != expected).sum() <= 2 and log_probs.isfinite().all()
    assert draw(logits, uniforms[:1], [(0.0, 0, 1.0)])[0] == logits.argmax()


def test_logits_that_are_not_numbers_still_give_a_token_of_the_vocabulary():
    rows = [settings for settings, _ in CASES]
    tokens, _ = draw(torch.full((130,), torch.nan), torch.full((len(rows),), 0.5, dtype=torch.float64), rows)
    assert all(0 <= token < 130 for token in tokens)


def test_top_p_over_many_blocks_keeps_the_likeliest_tokens_that_hold_it():
    logits = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    ranked, tokens = logits.softmax(0).sort(descending=True)
    drawn, _ = draw(logits, torch.arange(5000, dtype=torch.float64) / 5000, [(1.0, 0, 0.7)] * 5000)
    assert set(drawn.tolist()) == set(tokens[ranked.cumsum(0) - ranked < 0.7].tolist())


@pytest.mark.parametrize("drawn", [1, 2])
def test_a_tie_at_the_edge_of_the_nucleus_keeps_one_token_whichever_is_drawn(drawn):
    log_probs = np.log([[0.6, 0.2, 0.2]])
    sampling = Sampling(1, top_p=0.7, kept_width=3)
    columns = truncated_columns(
        np.array([drawn]), log_probs[:, drawn], Likeliest(np.arange(3)[None], log_probs), sampling
    )
    assert columns[KEPT_IDS].tolist() == [[drawn, 0, -1, -1]] and np.exp(columns[LOG_PROBS]) == pytest.approx(0.25)
