"""A-branch's update with tree packing, beside the same update with only equal prompts shared."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from benchmarks.agent import TURN_TOKENS, TURNS, WORDS, next_history
from benchmarks.measure import describe_machine, print_table, with_the_workers_malloc
from benchmarks.workload import AGENT_BUDGET, MODEL_NAME, gsm8k_rows
from tests.engine.test_trees import batch_of, computed_tokens, distinct_tokens
from verl_lite.batch import Ragged
from verl_lite.batch.partition import micro_batches
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig, OptimConfig
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead


def group_of(question, episodes):
    """The sequences that the agent leaves, with random replies. Its second turn still goes on from its first."""
    tokenizer, random = AutoTokenizer.from_pretrained(MODEL_NAME), np.random.default_rng(0)
    prompts, responses, masks = [], [], []
    for _ in range(episodes):
        messages = [{"role": "user", "content": question}]
        for turn in range(TURNS):
            context = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            reply = " ".join(random.choice(WORDS, TURN_TOKENS))
            if turn == 1:
                between = context[len(prompts[-1]) + TURN_TOKENS :]
                responses[-1] += between + tokenizer.encode(reply)
                masks[-1] += [False] * len(between) + [True] * TURN_TOKENS
            else:
                prompts.append(context)
                responses.append(tokenizer.encode(reply))
                masks.append([True] * TURN_TOKENS)
            messages = next_history(messages, reply, forgets=True)
    return batch_of(prompts, responses).with_columns(loss_mask=Ragged.from_rows(masks, bool))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with_the_workers_malloc()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        tree = group_of(gsm8k_rows(Path(folder))[0]["extra_info"]["question"], arguments.episodes)
    # Rows of different kinds share nothing.
    batches = {"Tree": tree, "Shared prompts alone": tree.with_columns(rope_kind=tree["prefix"])}

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    source = ModelConfig(path=MODEL_NAME)
    engine = Engine(EngineSpec(PolicyHead, source, torch.device("cpu"), torch.float32, optim=OptimConfig()))

    def update(batch):
        start = time.perf_counter()
        plan = PassPlan(max_tokens=AGENT_BUDGET)
        result = engine.train_step(batch, plan, lambda outputs, _: (outputs["log_probs"].sum(), {}), lr=0.0)
        return time.perf_counter() - start, result.meta["grad_norm"]

    update(tree.take(range(2 * (TURNS - 1))))  # The first update also takes its memory from the system.
    rounds = [{name: update(batch) for name, batch in batches.items()} for _ in range(arguments.rounds)]
    rows = []
    for name, batch in batches.items():
        computed = sum(computed_tokens(batch.take(rows)) for rows in micro_batches(batch, None, AGENT_BUDGET))
        seconds = [one[name][0] for one in rounds]
        times = f"{mean(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        rows.append([name, computed, f"{computed / distinct_tokens(tree):.3f}", times, f"{rounds[0][name][1]:.7g}"])
    print_table(("Packing", "Tokens computed", "To the distinct ones", "Update s", "Gradient norm"), rows)


if __name__ == "__main__":
    main()
