"""The trainer sends each token to the experts that the rollout chose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import plain
from tests.agents.chat import MULTI_TURN, environment, save_chat_model, save_secrets
from tests.models.families import save_family
from tests.rollout.engines import CPU, groups, weights_of
from tests.runs import ACTOR, ahead, relative_gap
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig, RolloutConfig
from verl_lite.controller.parcel import Parcel
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.experts import routers_of
from verl_lite.engine.heads import PolicyHead
from verl_lite.episodes.collate import collate
from verl_lite.episodes.episode import Episode, Group, TokenSequence
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.interface import Sampling, generate
from verl_lite.workers import records

CHANGED = "actor/router_replay/changed_tokens"


class ForcedTopK(torch.overrides.TorchFunctionMode):
    """The stock routers' choice among their 4 experts gives these routes, one layer after the other."""

    def __init__(self, routes):
        super().__init__()
        self._layers = iter(torch.tensor(routes).long().unbind(1))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (4,):
            chosen = next(self._layers)
            return args[0].gather(1, chosen), chosen
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "DeepSeek-V3", "gpt-oss", "Qwen3.5-MoE with vision"])
def test_other_routes_give_the_gradient_of_the_stock_model_on_those_routes(name, tmp_path, monkeypatch):
    folder, rng = save_family(tmp_path, name), np.random.default_rng(0)
    model = plain.load(folder)
    prompt, responses = rng.integers(2, 10, 5), [rng.integers(2, 10, length) for length in (4, 6)]
    routes = [rng.random((4 + len(one), len(routers_of(model)), 4)).argsort()[..., :2] for one in responses]
    routes[1][:5] = routes[0][:5]
    total = 0
    for response, route in zip(responses, routes, strict=True):
        with ForcedTopK(route):
            logits = model(torch.tensor([[*prompt, *response[:-1]]])).logits[0, 4:]
        total += logits.log_softmax(-1)[range(len(response)), response].sum()
    expected = {key: one for key, one in plain.gradient_of(model, total).items() if one is not None}

    source = ModelConfig(path=str(folder))
    engine = Engine(
        EngineSpec(PolicyHead, source, CPU, torch.float32, optim=OptimConfig(), recompute=True, replays_routing=True)
    )
    columns = {"prompt_ids": Ragged.from_rows([prompt] * 2), "response_ids": Ragged.from_rows(responses)}
    columns |= {"prefix": np.zeros(2, int), "routes": np.fromiter(routes, object)}
    columns["loss_mask"] = columns["response_ids"].like(np.ones(10, bool))
    monkeypatch.setattr(engine, "_apply_gradients", lambda lr: 0.0)
    engine.train_step(Batch(columns), PassPlan(max_rows=2), lambda outputs, _: (outputs["log_probs"].sum(), {}), lr=0)
    assert relative_gap({key: weight.grad for key, weight in engine.trained.items()}, expected) < 1e-5
    assert 0.5 < engine.head.replay.take_metrics()["router_replay/changed_tokens"] <= 1


@torch.no_grad()
def test_the_rollout_reports_the_routes_of_shared_and_of_preempted_tokens(tmp_path):
    model = plain.load(folder := save_family(tmp_path, "Qwen3-MoE"))
    settings = RolloutConfig(kv_cache_gb=70 * 1024 / 2**30, max_num_batched_tokens=8)  # It holds 70 tokens.
    rollout = HfRollout(ModelConfig(path=str(folder)), settings, CPU, 64, weights_of(model), records_routes=True)
    requests = groups(Sampling(45, wants_routes=True))
    chosen = []
    for router in routers_of(model):
        router.register_forward_hook(lambda _, __, outputs: chosen.append(outputs[2]))
    for request, done in zip(requests, generate(rollout, requests), strict=True):
        chosen.clear()
        model(torch.tensor([[*request.prompt.tokens, *done.tokens[:-1]]]))
        assert np.array_equal(np.sort(done.routes), np.sort(torch.stack(chosen, 1)))
    (unwanted,) = generate(rollout, [replace(requests[0], sampling=Sampling(2))])
    assert unwanted.routes is None


def test_routes_of_several_turns_reach_other_workers_past_the_driver(one_step, tmp_path, monkeypatch):
    monkeypatch.setattr(Parcel, "open", lambda _: pytest.fail("The driver has opened a parcel"))
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = save_chat_model(tmp_path / "model", **experts, initializer_range=0.1)
    settings = [f"data.train_files={save_secrets(tmp_path / 'rows.jsonl')}", *environment("Chatty")]
    settings += ["data.max_prompt_length=16", "data.max_response_length=30", f"{MULTI_TURN}.max_turn_length=3"]
    run = one_step(model, *settings, f"{ACTOR}.ulysses_sequence_parallel_size=2")
    assert run.metrics[0][CHANGED] == 0 and any(0 in line["response_mask"] for line in run.responses())


def test_a_policy_that_has_moved_on_is_held_to_the_routes_unless_replay_is_off(one_step, tmp_path):
    model = save_family(tmp_path / "model", "Qwen3-MoE")
    settings = [*ahead("separate_async", 1), "trainer.total_training_steps=3", f"{ACTOR}.optim.lr=1e-2"]
    assert one_step(model, *settings, workers=1).metrics[-1][CHANGED] > 0
    assert CHANGED not in one_step(model, f"{ACTOR}.router_replay.mode=disabled", workers=1).metrics[0]


def test_rows_of_one_prompt_take_its_routes_from_one_of_them_and_lost_ones_are_left_to_the_router(monkeypatch):
    own, first, lost = (Parcel(np.full((4, 1, 1), number)) for number in (1, 2, 3))
    monkeypatch.setattr(lost, "open", lambda: None)
    rows = [records.Records(own, prompt_routes=first), records.Records(lost, prompt_routes=first), None]
    batch = Batch({"records": np.array(rows), "prompt_ids": Ragged.from_rows([[5, 6]] * 3)})
    shared, *others = records.with_records(batch, routes=True)["routes"]
    assert shared.ravel().tolist() == [2, 2, 1, 1] and others == [None, None]


def test_rows_that_ended_under_other_weights_keep_their_own_routes_for_the_prompt():
    prompt = Context(np.array([5, 6], np.int32))
    episodes = []
    for number, version in enumerate((0, 1, 1)):
        own = records.Records(Parcel(np.full((3, 1, 1), number)))
        columns = {"rollout_versions": np.array([0, version])}
        sequence = TokenSequence(prompt, np.array([7, 8]), np.ones(2, bool), columns, records=own)
        episodes.append(Episode(None, [sequence], "", "stop"))
    batch = records.with_records(collate([Group(None, 0, None, episodes)]), routes=True)
    assert [routes.ravel().tolist() for routes in batch["routes"]] == [[0, 0, 0], [1, 1, 1], [1, 1, 2]]
