"""Which tokens top-k, top-p and min-p have kept at each place, from the likeliest ones that an engine reports."""

from typing import NamedTuple

import numpy as np

from verl_lite.rollout.interface import KEPT_COUNT, KEPT_IDS, LOG_PROBS, Sampling

TIED = 1e-4  # Log-probs that are this close come from equal logits.


class Likeliest(NamedTuple):
    """[place, rank]: the likeliest tokens in order, and their log-probs over the whole vocabulary."""

    ids: np.ndarray
    log_probs: np.ndarray


def truncated_columns(
    tokens: np.ndarray, log_probs: np.ndarray, likeliest: Likeliest, sampling: Sampling
) -> dict[str, np.ndarray]:
    """Each token's log-prob among those that were kept, their ids and their number.

    The ids start with the token that was drawn, and -1 pads them. Where more were kept than the engine has reported,
    there are no ids, the number is 0, and the log-prob stays that over the whole vocabulary.
    """
    ids, ranked = (array[:, : sampling.kept_width] for array in likeliest)
    probs = np.exp(ranked.astype(np.float64))
    is_kept, is_known = _kept_among(probs, sampling)
    if not sampling.top_k and sampling.top_p < 1:
        _swap_ties(is_kept, ids == tokens[:, None], np.isclose(ranked, log_probs[:, None], rtol=0, atol=TIED))
    # The drawn token counts in any case, since rounding may have ranked it past the edge.
    is_other = is_kept & (ids != tokens[:, None]) & is_known[:, None]
    mass = np.exp(log_probs.astype(np.float64)) + (probs * is_other).sum(1)

    others_first = np.argsort(~is_other, axis=1, kind="stable")
    others = np.take_along_axis(np.where(is_other, ids, -1), others_first, 1)
    return {
        LOG_PROBS: np.where(is_known, log_probs - np.log(mass), log_probs).astype(np.float32),
        KEPT_IDS: np.column_stack([np.where(is_known, tokens, -1), others]).astype(np.int32),
        KEPT_COUNT: (is_known + is_other.sum(1)).astype(np.int32),
    }


def _swap_ties(is_kept: np.ndarray, is_drawn: np.ndarray, is_tied: np.ndarray) -> None:
    """bf16 logits often tie at the edge of the nucleus, where the sampler may keep another token than is listed."""
    places = np.flatnonzero(~(is_kept & is_drawn).any(1))
    edges = is_kept[places].sum(1) - 1
    is_kept[places, edges] &= ~is_tied[places, edges]


def _kept_among(probs: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """Which of the ranked tokens were kept, and for each place whether no others were. Top-p acts last."""
    is_kept = probs >= sampling.min_p * probs[:, :1]
    probs = probs * is_kept
    has_every_candidate = ~is_kept[:, -1] | (sampling.top_k > 0) | (probs.sum(1) > 1 - 1e-6)
    if sampling.top_p == 1:
        return is_kept, has_every_candidate
    nucleus_mass = sampling.top_p * np.where(has_every_candidate, probs.sum(1), 1)
    is_kept &= probs.cumsum(1) - probs < nucleus_mass[:, None]
    holds_the_nucleus = (probs.sum(1) >= nucleus_mass) & (sampling.min_p == 0)
    return is_kept, has_every_candidate | holds_the_nucleus
