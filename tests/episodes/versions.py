"""Checks responses that more than one version of the weights drew."""

import pytest

from tests import plain
from verl_lite.episodes import rollout_workers
from verl_lite.episodes.collector import Collector
from verl_lite.episodes.episode import episodes_of
from verl_lite.rollout.interface import LOG_PROBS, VERSIONS


def record_sequences(monkeypatch):
    """The engines report after every decode step, so that a sync finds responses unfinished."""
    taken, take = [], Collector.take

    def recording(*arguments):
        groups = take(*arguments)
        taken.extend(episode.sequences[0] for episode in episodes_of(groups))
        return groups

    monkeypatch.setattr(rollout_workers, "CALL_S", 0.0)
    monkeypatch.setattr(Collector, "take", recording)
    return taken


def assert_each_token_has_its_versions_log_prob(sequences, run, base_model, tolerance):
    """It is what that version gives on the whole context, so no key or value of an older one was reused."""
    mixed = [one for one in sequences if one.columns[VERSIONS][0] < one.columns[VERSIONS][-1]]
    assert mixed and max(line["training/off_policy/trajectory_spans/max"] for line in run.metrics) > 1
    for one in mixed[:2] + mixed[-2:]:
        assert list(one.columns[VERSIONS]) == sorted(one.columns[VERSIONS])
        for version in set(one.columns[VERSIONS].tolist()):
            model = plain.load(base_model)
            model.load_state_dict(run.weights(version) if version else {}, strict=False)
            expected, _ = plain.log_probs_and_entropy(model, one.context.tokens.tolist(), one.tokens.tolist())
            drawn = one.columns[VERSIONS] == version
            assert one.columns[LOG_PROBS][drawn] == pytest.approx(expected.detach().numpy()[drawn], abs=tolerance)
