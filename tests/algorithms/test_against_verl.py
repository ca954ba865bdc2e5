"""verl_values.json holds what verl 0.9.1 computed on fixed inputs, in float64."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.algorithms.estimates import estimate
from verl_lite import registry
from verl_lite.algorithms.aggregation import loss_weights
from verl_lite.algorithms.kl import kl_estimate
from verl_lite.algorithms.losses import PolicyInputs, value_loss
from verl_lite.batch import Ragged
from verl_lite.config.roles import ActorConfig
from verl_lite.config.schema import AlgorithmConfig

VERL = json.loads(Path(__file__).with_name("verl_values.json").read_text())
GIVEN = VERL["inputs"]
LENGTHS = np.array([len(row) for row in GIVEN["log_probs"]])
ROW = torch.tensor(np.repeat(np.arange(len(LENGTHS)), LENGTHS))


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


def settings(schema, case):
    return schema(**{key: value for key, value in case.items() if key in schema.model_fields})


def aggregate(terms, case):
    return (terms * torch.tensor(loss_weights(LENGTHS, case["loss_agg_mode"], 6))[ROW]).sum()


@pytest.mark.parametrize("case", VERL["advantages"], ids=lambda case: case["adv_estimator"])
def test_advantages(case):
    rewards, values = (Ragged.from_rows(GIVEN[name], np.float64) for name in ("token_rewards", "values"))
    config = settings(AlgorithmConfig, case | {"use_kl_in_reward": True})  # The given rewards are on every token.
    advantages, returns = estimate(config, rewards, GIVEN["group"], values, np.array(GIVEN["greedy_baseline"]))
    close(advantages, flat(case["advantages"]))
    if "returns" in case:
        close(returns, flat(case["returns"]))


@pytest.mark.parametrize("case", VERL["policy_losses"], ids=lambda case: f"{case['loss_mode']}-{case['loss_agg_mode']}")
def test_policy_losses(case):
    log_probs = flat(GIVEN["log_probs"]).requires_grad_()
    old, advantages = flat(GIVEN["old_log_probs"]), flat(GIVEN["advantages"])
    inputs = PolicyInputs(log_probs, old, advantages, torch.ones_like(old), ROW, len(LENGTHS))
    terms, metrics = registry.policy_losses[case["loss_mode"]](inputs, settings(ActorConfig, case))
    loss = aggregate(terms, case)
    loss.backward()
    close(loss.item(), case["loss"])
    close(log_probs.grad, flat(case["gradient"]))
    metrics["ppo_kl"] = -inputs.log_ratio.detach()
    for name, expected in case["metrics"].items():
        close(metrics.get(name.removeprefix("actor/"), torch.zeros(1)).double().mean(), expected)


@pytest.mark.parametrize("case", VERL["kl"], ids=lambda case: case["kl_type"])
def test_kl(case):
    log_probs = flat(GIVEN["log_probs"]).requires_grad_()
    values = kl_estimate(log_probs, flat(GIVEN["ref_log_probs"]), case["kl_type"])
    values.sum().backward()
    close(values.detach(), flat(case["values"]))
    close(log_probs.grad, flat(case["gradient"]))


@pytest.mark.parametrize("case", VERL["value_losses"], ids=lambda case: case["loss_agg_mode"])
def test_value_loss(case):
    values = flat(GIVEN["new_values"])
    terms, metrics = value_loss(values, flat(GIVEN["values"]), flat(case["returns"]), case["cliprange_value"])
    close(aggregate(terms, case), case["loss"])
    close(metrics["vf_clipfrac"].double().mean(), case["vf_clipfrac"])


def test_the_light_registry_lists_what_is_built_in():
    def built_in(table):
        return {name for name, function in table.items() if function.__module__.startswith("verl_lite.")}

    assert built_in(registry.estimators) == set(registry.BUILT_IN_ESTIMATORS)
    assert built_in(registry.policy_losses) == set(registry.BUILT_IN_LOSSES)
