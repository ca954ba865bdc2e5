"""The built-in engine's requests, against draws from the stock model with no engine."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests import plain
from tests.rollout.engines import assert_as_expected, drain, groups, rollout_on, weights_of
from tests.tiny import save_model
from verl_lite.batch.context import Context, Media
from verl_lite.config.roles import RolloutConfig
from verl_lite.devices.memory import GIB
from verl_lite.rollout.hf.memory import cache_bytes
from verl_lite.rollout.interface import Request, Sampling, generate
from verl_lite.utils.pictures import Picture

SLOT_GB = 1024 / GIB  # Two layers' keys and values, for two heads of 32 in fp32.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    # Wide enough for the prepacked CPU weights.
    shape = {"intermediate_size": 512, "initializer_range": 0.1}
    return [save_model(tmp_path_factory.mktemp("wide"), seed=seed, **shape) for seed in (0, 1)]


@pytest.fixture(scope="module")
def models(folders):
    return [plain.load(folder) for folder in folders]


def tokens_computed(rollout):
    """A list that gains the number of tokens in each forward pass from now on."""
    counts = []
    rollout.decoder.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: counts.append(out.shape[1]))
    return counts


@pytest.mark.parametrize(
    "limits", [{}, {"max_num_seqs": 1}, {"max_num_seqs": 5, "max_num_batched_tokens": 4}, {"kv_cache_gb": 1e-9}]
)
def test_a_seed_draws_the_same_however_many_rows_decode_at_once(limits, folders, models):
    requests = groups(Sampling(10, (1, 5), temperature=1.5))
    completions = generate(rollout_on(folders[0], **limits), requests)
    assert_as_expected(requests, completions, models)
    assert {one.tokens[-1] for one in completions if one.finish_reason == "stop"} == {1, 5}


def test_a_full_pool_makes_rows_wait_or_recomputes_them_and_never_grows_past_its_limit(folders, models):
    rollout, requests = rollout_on(folders[0], context=128, kv_cache_gb=200 * SLOT_GB), groups(Sampling(100), n=2)
    counts, completions = tokens_computed(rollout), []
    rollout.add(requests)
    while rollout.unfinished:
        completions += rollout.step()
        assert len(rollout.decoder.pool.layers[0].keys) <= 200
    assert max(counts) > 40  # No prompt is that long, so a preempted row's tokens were prefilled.
    assert_as_expected(requests, completions, models)


@pytest.mark.parametrize("max_num_seqs", [1, 256])
def test_a_prompt_is_computed_once_for_its_group_and_so_is_a_start_that_prompts_share(max_num_seqs, folders, models):
    system, rollout = np.arange(20) % 7 + 2, rollout_on(folders[0], max_num_seqs=max_num_seqs)
    requests = [Request(row, Context(np.r_[system, row % 2 + 2, 4, 5]), Sampling(3), row) for row in range(8)]
    counts = tokens_computed(rollout)
    assert_as_expected(requests, generate(rollout, requests), models)
    assert sum(counts) == 20 + 2 * 2 + 8 * 3


def test_prompts_with_the_same_placeholders_share_only_what_comes_before_different_media(folders):
    rollout = rollout_on(folders[0])
    prompts = [
        Context(np.arange(12) % 7 + 2, (Media(5, 8, Picture(digest, (1, 1), "")),))
        for digest in (b"cat", b"cat", b"dog")
    ]
    counts = tokens_computed(rollout)
    generate(rollout, [Request(row, prompt, Sampling(1), row) for row, prompt in enumerate(prompts)])
    assert sum(counts) == 11 + (11 - 5) + 3


@pytest.mark.parametrize("ending", ["length", "abort"])
def test_a_request_that_extends_an_earlier_one_computes_only_what_is_new(ending, folders, models):
    rollout, first = rollout_on(folders[0]), Request(0, Context(np.arange(2, 10)), Sampling(6), 0, keep_cache=True)
    rollout.add([first])
    (done,) = drain(rollout) if ending == "length" else rollout.step() + rollout.step() + rollout.abort([0])
    second, counts = (
        Request(0, Context(np.r_[first.prompt.tokens, done.tokens, 3, 4]), Sampling(2), 1),
        tokens_computed(rollout),
    )
    assert_as_expected([second], generate(rollout, [second]), models)
    assert counts == [2, 1, 1]
    rollout.load_weights(weights_of(models[1]), version=1)
    assert_as_expected([second], generate(rollout, [second]), models)
    assert counts[3] == len(second.prompt) - 1


def test_the_pool_does_not_grow_with_the_number_of_requests(folders):
    rollout = rollout_on(folders[0], max_num_seqs=4)
    prompts = np.random.default_rng(0).integers(10, size=(100, 9))
    generate(rollout, [Request(row, Context(prompts[row // 2]), Sampling(4), row) for row in range(200)])
    assert len(rollout.decoder.pool.layers[0].keys) <= 1.5 * 4 * 13


@pytest.mark.parametrize("seed", range(8))
def test_random_adds_aborts_sleeps_and_new_weights(seed, folders, models):
    chance, requests, completions, loaded = random.Random(seed), [], [], [models[0]]
    limits = {"max_num_seqs": chance.choice([2, 6]), "kv_cache_gb": chance.choice([64, 90, 9999]) * SLOT_GB}
    rollout, contexts = rollout_on(folders[0], **limits), [[2], [3, 4, 5, 6], [3, 4, 7]]
    for _ in range(150):
        action = chance.choices(["add", "abort", "load", "step"], [6, 1, 1, 30])[0]
        if action == "add":
            prompt = np.array(chance.choice(contexts)[:20] + [8] * chance.randrange(2))
            settings = {"temperature": chance.choice([0, 1, 2]), "top_k": chance.choice([0, 0, 3])}
            sampling = Sampling(chance.randint(1, 40), chance.choice([(), (1,), (1, 5, 6)]), **settings)
            requests.append(Request(len(requests), Context(prompt), sampling, len(requests), chance.random() < 0.5))
            rollout.add(requests[-1:])
        elif action == "load":
            if chance.random() < 0.5:
                rollout.sleep()
            loaded.append(models[len(loaded) % 2])
            rollout.load_weights(weights_of(loaded[-1]), version=len(loaded) - 1)
        else:
            ended = rollout.step() if action == "step" else rollout.abort(chance.sample(range(30), 10))
            contexts += [[*requests[one.id].prompt.tokens, *one.tokens] for one in ended]
            completions += ended
    assert_as_expected(requests, completions + drain(rollout), loaded)


def test_new_weights_reach_the_unfinished_requests_and_each_token_has_its_version(folders, models):
    rollout, requests = rollout_on(folders[0]), groups(Sampling(5))
    rollout.add(requests)
    assert rollout.step() + rollout.step() == []
    rollout.load_weights(weights_of(models[1]), version=1)
    completions = drain(rollout)
    assert {tuple(one.columns["rollout_versions"]) for one in completions} == {(0, 0, 1, 1, 1)}
    assert_as_expected(requests, completions, models)


def test_requests_that_cannot_run_are_refused_whole(folders):
    rollout, good = rollout_on(folders[0]), Request(0, Context(np.array([2])), Sampling(4), 0)
    for bad, message in [
        (good, "already a request with the id 0"),
        (replace(good, id=1, prompt=np.array([], int)), "has 0 prompt tokens"),
        (replace(good, id=1, sampling=Sampling(64)), "sum at most 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            rollout.add([good, bad])
        assert not rollout.unfinished
    rollout.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        rollout.step()


def test_on_a_gpu_the_cache_gets_the_engines_share_or_what_is_free(models):
    def gib(weights, free, **settings):
        return cache_bytes(RolloutConfig(**settings), models[0].config, weights * GIB, free * GIB, 80 * GIB) / GIB

    assert gib(15, 60) == pytest.approx(25, abs=0.1)
    assert gib(15, 60, gpu_memory_utilization=0.8) == pytest.approx(49, abs=0.1)
    assert gib(15, 10) == pytest.approx(9, abs=0.1)
    assert gib(50, 20) == 0


def test_a_tensor_left_out_of_the_sync_is_an_error(folders, models):
    weights = [item for item in weights_of(models[0]) if item[0] != "model.norm.weight"]
    with pytest.raises(RuntimeError, match=r"left out 1 tensor.*model\.norm\.weight"):
        rollout_on(folders[0]).load_weights(weights, version=1)
