"""Checks responses that more than one version of the weights drew."""

import pytest

from tests import plain
from verl_lite.episodes import generation
from verl_lite.episodes.collector import Collector


def record_trajectories(monkeypatch):
    """The engines report after every decode step, so that a sync finds responses unfinished."""
    taken, take = [], Collector.take

    def recording(*arguments):
        groups = take(*arguments)
        taken.extend(trajectory for group in groups for trajectory in group.trajectories)
        return groups

    monkeypatch.setattr(generation, "CALL_S", 0.0)
    monkeypatch.setattr(Collector, "take", recording)
    return taken


def assert_each_token_has_its_versions_log_prob(trajectories, run, base_model, tolerance):
    """It is what that version gives on the whole context, so no key or value of an older one was reused."""
    mixed = [one for one in trajectories if one.versions[0] < one.versions[-1]]
    assert mixed and max(line["training/off_policy/trajectory_spans/max"] for line in run.metrics) > 1
    for one in mixed[:2] + mixed[-2:]:
        assert list(one.versions) == sorted(one.versions)
        for version in set(one.versions.tolist()):
            model = plain.load(base_model)
            model.load_state_dict(run.weights(version) if version else {}, strict=False)
            expected, _ = plain.log_probs_and_entropy(model, one.prompt.ids.tolist(), one.tokens.tolist())
            drawn = one.versions == version
            assert one.log_probs[drawn] == pytest.approx(expected.detach().numpy()[drawn], abs=tolerance)
