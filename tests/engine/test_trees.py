"""An agent's sequences share prefixes at any depth. Each is computed once, with the stock model's result."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import plain
from tests.engine.test_architectures import engine_for
from tests.models import families
from tests.tiny import save_model
from verl_lite.batch import Batch, Media, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.batch.partition import balance, micro_batches
from verl_lite.batch.prefix_tree import WORTH_A_BRANCH, branches_of
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import OptimConfig
from verl_lite.utils.pictures import Picture

CPU = torch.device("cpu")


def batch_of(prompts, responses):
    prefixes = {}
    return Batch(
        {
            "group": np.zeros(len(prompts), int),
            "prefix": np.array([prefixes.setdefault(tuple(prompt), len(prefixes)) for prompt in prompts]),
            "prompt_ids": Ragged.from_rows(prompts, np.int32),
            "response_ids": Ragged.from_rows(responses, np.int32),
        }
    )


def forgetful_episodes(episodes=2, turns=4):
    """Each turn sees all observations, and only the reply before it."""
    random = np.random.default_rng(0)
    prompt, prompts, responses = random.integers(2, 10, 20), [], []
    for _ in range(episodes):
        history, last_reply = prompt, []
        for observation, reply in zip(
            random.integers(2, 10, (turns, 18)), random.integers(2, 10, (turns, 5)), strict=True
        ):
            prompts.append(np.concatenate([history, last_reply]))
            responses.append(np.concatenate([observation, reply]))
            history, last_reply = np.concatenate([history, observation]), reply
    batch = batch_of(prompts, responses)
    return batch.with_columns(loss_mask=Ragged.from_rows([np.arange(23) >= 18] * len(batch), bool))


def fed(batch):
    return [
        (*prompt, *response[:-1]) for prompt, response in zip(batch["prompt_ids"], batch["response_ids"], strict=True)
    ]


def distinct_tokens(batch):
    return len({tokens[: length + 1] for tokens in fed(batch) for length in range(len(tokens))})


def computed_tokens(batch):
    return sum(branch.stop - branch.start for branch in branches_of(batch))


def assert_stock_gradient(engine, stock):
    """After one update, AdamW's first moment is a tenth of the gradient."""
    moments = {name: engine._optimizer.state[weight]["exp_avg"] for name, weight in engine.trained.items()}
    gradient = torch.cat([10 * moments[name].flatten() for name, _ in stock.named_parameters()])
    expected = torch.cat([weight.grad.flatten() for weight in stock.parameters()])
    assert (gradient - expected).norm() < 1e-5 * expected.norm()


PIECES = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, WORTH_A_BRANCH])), min_size=1, max_size=4).map(
    lambda pieces: [token for token, count in pieces for _ in range(count)]
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(PIECES, PIECES), min_size=1, max_size=8))
def test_a_rows_branches_spell_its_sequence_and_little_stands_twice(rows):
    batch = batch_of(*zip(*rows, strict=True))
    sequences, branches = fed(batch), branches_of(batch)
    for row, sequence in enumerate(sequences):
        path = [index for index, branch in enumerate(branches) if row in branch.rows]
        assert [branches[index].parent for index in path] == [None, *path[:-1]]
        spelled = [sequences[one.rows[0]][one.start : one.stop] for one in map(branches.__getitem__, path)]
        assert sum(spelled, ()) == sequence
    assert 0 <= computed_tokens(batch) - distinct_tokens(batch) < WORTH_A_BRANCH * len(branches)


@pytest.mark.parametrize("name", ["rope_kind", "routes"])
def test_equal_tokens_are_not_shared_under_other_frequencies_or_experts(name):
    routes = np.zeros((2, 40, 1, 2), np.uint8)
    routes[1, 25:] = 1
    columns = {"rope_kind": np.arange(2), "routes": np.fromiter(routes, object)}
    batch = batch_of([[3] * 10] * 2, [[4] * 31] * 2)
    assert computed_tokens(batch) == 40
    assert computed_tokens(batch.with_columns(**{name: columns[name]})) == {"rope_kind": 80, "routes": 55}[name]


def test_a_batch_is_cut_where_its_sequences_share_least():
    batch = forgetful_episodes(episodes=4)
    one_episode = computed_tokens(batch.take(range(4)))
    by_episode = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]
    assert sorted(map(sorted, micro_batches(batch, None, one_episode * 3 // 2))) == by_episode
    assert sorted(balance(batch, 4)) == by_episode
    for rows in micro_batches(batch, None, 130):
        assert computed_tokens(batch.take(rows)) <= 130


@pytest.mark.parametrize("family", ["qwen2", "window", "hybrid"])
def test_a_tree_gives_the_stock_gradient_with_logits_for_trained_tokens_only(family, tmp_path):
    model_type, shape = {"qwen2": ("qwen2", {}), "window": ("mistral", {"sliding_window": 30})}.get(
        family, families.FAMILIES["Qwen3.5"]
    )
    save_model(tmp_path, model_type, **shape)
    engine, stock = engine_for(tmp_path, optim=OptimConfig(clip_grad=1e9)), plain.load(tmp_path)
    batch, plan = forgetful_episodes(), PassPlan(max_tokens=9999)
    inputs = engine.head.prepare(batch, plan, CPU)
    assert inputs.input_ids.numel() <= 1.05 * distinct_tokens(batch) < 0.6 * sum(map(len, fed(batch)))
    assert len(inputs.targets) == 5 * len(batch)

    ours = engine.forward(batch, plan)["log_probs"]
    for row, sequence in enumerate(fed(batch)):
        log_probs = stock(torch.tensor([sequence])).logits[0, -5:].log_softmax(-1)
        expected = log_probs[range(5), batch["response_ids"][row][-5:].tolist()]
        np.testing.assert_allclose(ours[row], [*[0] * 18, *expected.tolist()], atol=1e-5)
        expected.sum().backward()
    engine.train_step(batch, plan, lambda outputs, _: (outputs["log_probs"].sum(), {}), lr=0.0)
    assert_stock_gradient(engine, stock)


def test_rows_whose_routes_differ_inside_a_picture_part_before_it():
    picture = Media(20, 30, Picture(b"digest", (1, 1), "image/png"))
    routes = np.zeros((2, 40, 1, 2), np.int16)
    routes[1, 25] = 1
    batch = batch_of([[2] * 35 + [3], [2] * 35 + [4]], [[5] * 5] * 2)
    batch = batch.with_columns(media=media_column([(picture,)] * 2), routes=np.fromiter(routes, object))
    assert [(one.start, one.stop) for one in branches_of(batch)] == [(0, 20), (20, 40), (20, 40)]
