"""Buckets, the columns of a batch, and the types of the role handles."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.runs import ROOT
from verl_lite.batch import Batch
from verl_lite.batch.context import Context, Media
from verl_lite.batch.partition import balance
from verl_lite.episodes.collate import collate
from verl_lite.episodes.episode import Episode, Group, TokenSequence
from verl_lite.utils.pictures import Picture
from verl_lite.workers.buckets import Buckets, describe_tensors

WRONG_CALLS = """
from verl_lite.batch import Batch
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.group import Models

def step(models: Models, batch: Batch, metrics: StepMetrics) -> None:
    reveal_type(models.reference.compute_log_prob(batch))
    metrics.measure("values", models.critic.compute_values, batch.columns)
    metrics.measure("update_actor", models.actor.update, batch)
    models.reward_model.update(batch, 0.1)
"""


@pytest.mark.parametrize("bucket_bytes", [1, 7, 64, 251, 10**9])
def test_tensors_of_any_size_and_type_come_out_of_the_buckets_whole(bucket_bytes):
    tensors = [torch.randn(9, 5).T, torch.randn(3).bfloat16(), torch.empty(0), torch.tensor(7), torch.rand(57) > 0.5]
    weights = [(str(number), tensor) for number, tensor in enumerate(tensors)]
    buckets = Buckets(describe_tensors(weights), bucket_bytes, torch.device("cpu"))
    sent = [bucket.clone() for bucket in buckets.pack(weights)]
    assert max(map(len, sent)) == min(bucket_bytes, 251)
    received = list(buckets.unpack(lambda bucket: bucket.copy_(sent.pop(0))))
    assert not sent and describe_tensors(received) == describe_tensors(weights)
    assert all(torch.equal(ours, tensor) for (_, ours), tensor in zip(received, tensors, strict=True))


def test_rows_of_one_group_with_other_contexts_share_a_baseline_and_no_prefix():
    def episode(*contexts):
        one = np.ones(1, int)
        return Episode(None, [TokenSequence(context, one, one, {}) for context in contexts], "", "stop")

    plain, longer = Context(np.array([3])), Context(np.array([3, 4]))
    cat, dog = (Context(np.array([3, 4]), (Media(1, 2, Picture(digest, (1, 1), "")),)) for digest in (b"cat", b"dog"))
    batch = collate([Group(None, 0, None, [episode(plain), episode(longer, cat), episode(dog, plain)])] * 2)
    assert batch["group"].tolist() == [0] * 5 + [1] * 5
    assert batch["episode"].tolist() == [0, 1, 1, 2, 2, 3, 4, 4, 5, 5]
    assert batch["prefix"].tolist() == [0, 1, 2, 3, 0, 4, 5, 6, 7, 4]
    with pytest.raises(KeyError, match="advantage"):
        batch.select("group", "advantage")


def test_new_requests_go_to_the_engines_with_the_least_backlog():
    assert balance(Batch({"prefix": np.arange(8) // 4}), 3, backlog=[9, 0, 1]) == [[], [0, 1, 2, 3], [4, 5, 6, 7]]


def test_mypy_follows_a_batch_into_each_role(tmp_path):
    pytest.importorskip("mypy")
    (file := tmp_path / "wrong_calls.py").write_text(WRONG_CALLS)
    report = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    lines = report.stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["8", "9", "10"], report.stdout
    assert "verl_lite.batch.batch.Batch" in lines[0]
