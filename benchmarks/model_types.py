"""Tries every causal language model type of the installed transformers, as a tiny random model, in one process each.

A type `trains` if the rollout's and the trainer's log-probs, and the gradient, are stock transformers', and its critic
takes a step. Or the pre-flight has `refused` it. Anything else is a `CRASH` or `WRONG`, and the exit code is then 1.
`not built` means that stock transformers itself could not build and run the type from its shrunken default config.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_configs import tiny_model
from tests import plain
from tests.runs import relative_gap
from verl_lite import ModelError
from verl_lite.batch import Batch, Context, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import CriticModelConfig, ModelConfig, OptimConfig, RolloutConfig
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead, ValueHead
from verl_lite.models.loading import silence_transformers
from verl_lite.preflight.model_types import NOT_CAUSAL
from verl_lite.preflight.models import inspect_model
from verl_lite.rollout.hf.engine import HfRollout
from verl_lite.rollout.interface import Request, Sampling, generate

CPU = torch.device("cpu")
PROMPTS = [np.random.default_rng(length).integers(2, 60, length) for length in (9, 1, 4) for _ in range(2)]
LARGEST_GAP = 1e-3
LIMIT_S = 300


def stock_model(model_type, folder):
    built = tiny_model(model_type)
    built.save_pretrained(folder)
    model = type(built).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    model.config.get_text_config().use_cache = False
    log_probs, _ = plain.log_probs_and_entropy(model, PROMPTS[0].tolist(), [3, 4, 5])
    log_probs.sum().backward()
    model.zero_grad()
    return model


def gaps_to_stock(stock, source):
    spec = EngineSpec(PolicyHead, source, CPU, torch.float32, optim=OptimConfig(clip_grad=1e9), recompute=True)
    engine = Engine(replace(spec, replays_routing=True))
    settings = RolloutConfig(max_num_seqs=4)
    rollout = HfRollout(source, settings, CPU, 32, engine.named_weights(), engine.head.packs, records_routes=True)
    drawn = generate(
        rollout,
        [
            Request(row, Context(prompt), Sampling(5 + row, wants_routes=True), row)
            for row, prompt in enumerate(PROMPTS)
        ],
    )
    columns = {"prompt_ids": PROMPTS, "response_ids": [one.tokens for one in drawn]}
    batch = Batch({name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()})
    batch = batch.with_columns(
        prefix=np.arange(len(PROMPTS)) // 2, routes=np.fromiter((one.routes for one in drawn), object)
    )
    plan = PassPlan(max_tokens=160)
    ours = engine.train_step(batch, plan, lambda outputs, _: (outputs["log_probs"].sum(), {}), 0.0, keep_outputs=True)
    pairs = zip(*columns.values(), strict=True)
    expected = torch.cat([plain.log_probs_and_entropy(stock, one.tolist(), two.tolist())[0] for one, two in pairs])
    wanted = plain.gradient_of(stock, expected.sum())
    # After one step, AdamW's first moment is a tenth of the gradient.
    gradient = {name: 10 * engine._optimizer.state[weight]["exp_avg"] for name, weight in engine.trained.items()}
    wanted = {name: torch.zeros_like(one) if wanted[name] is None else wanted[name] for name, one in gradient.items()}
    gaps = {
        "trainer": np.abs(ours["log_probs"].values - expected.detach().numpy()).max(),
        "rollout": np.abs(
            np.concatenate([one.columns["rollout_log_probs"] for one in drawn]) - expected.detach().numpy()
        ).max(),
        "gradient": relative_gap(gradient, wanted),
    }
    critic = Engine(EngineSpec(ValueHead, CriticModelConfig(path=source.path), CPU, torch.float32, optim=OptimConfig()))
    assert critic.train_step(batch, plan, lambda outputs, _: (outputs["values"].sum(), {}), 1e-3).meta["grad_norm"] > 0
    is_replayed = engine.head.replay and drawn[0].routes is not None
    return engine.head.layout + ", replayed" * bool(is_replayed), gaps


def verdict(model_type, shows_errors=False):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if reason := NOT_CAUSAL.get(model_type):
            return "refused", reason
        try:
            stock = stock_model(model_type, folder)
        except Exception as error:
            return "not built", first_line(error, shows_errors)
        try:
            source = ModelConfig(path=folder)
            try:
                inspect_model(source, "model.path")
                inspect_model(CriticModelConfig(path=folder), "critic.model.path")
            except ModelError as error:
                return "refused", str(error).partition("cannot be used: ")[2].splitlines()[0]
            layout, gaps = gaps_to_stock(stock, source)
        except Exception as error:
            return "CRASH", first_line(error, shows_errors)
    found = f"{layout}; " + ", ".join(f"{name} {gap:.0e}" for name, gap in gaps.items())
    return "trains" if all(gap < LARGEST_GAP for gap in gaps.values()) else "WRONG", found


def first_line(error, shows_errors):
    if shows_errors:
        traceback.print_exc()
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these, with the tracebacks of their errors")
    chosen = parser.parse_args().types
    silence_transformers()
    counts = Counter()
    for model_type in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with multiprocessing.get_context("fork").Pool(1) as process:
            try:
                result, detail = process.apply_async(verdict, (model_type, bool(chosen))).get(LIMIT_S)
            except multiprocessing.TimeoutError:
                result, detail = "CRASH", f"no result in {LIMIT_S} s"
        counts[result] += 1
        print(f"{model_type:<32}{result:<11}{detail}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return int(bool(counts["CRASH"] or counts["WRONG"]))


if __name__ == "__main__":
    sys.exit(main())
