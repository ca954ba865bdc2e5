"""Generation with and without drafting, where one response in eight is 8 times as long as the others."""

import argparse
import colorsys
import inspect
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
from transformers import AutoTokenizer

from benchmarks.measure import describe_machine, print_table, with_the_workers_malloc
from benchmarks.workload import MODEL_NAME, gsm8k_rows
from tests.rollout.engines import rollout_on, tokens_of
from verl_lite.batch import Context
from verl_lite.rollout.interface import Request, Sampling, generate

PROMPTS, SAMPLES, SHORT = 2, 8, 32
# For each case: what is asked about solved GSM8K problems or two functions of Python's `colorsys`, and the temperature.
REWRITE = "Copy these problems and their solutions, and correct any spelling mistakes.\n\n{solved}"
EDIT = "Add a docstring to each function, and give the whole file back.\n\n```python\n{code}```"
FUNCTIONS = [inspect.getsource(getattr(colorsys, name)) for name in colorsys.__all__]
CASES = {
    "Rewriting, at temperature 1": (REWRITE, 1.0),
    "Rewriting, at temperature 0.6": (REWRITE, 0.6),
    "Solving, at temperature 1": ("{question}", 1.0),
    "Editing code, at temperature 1": (EDIT, 1.0),
    "Editing code, at temperature 0.6": (EDIT, 0.6),
}


def requests_for(template, temperature, rows, tokenizer, seed):
    """No token stops a response, so each has its length."""
    requests = []
    for number in range(PROMPTS):
        problems = [row["extra_info"] for row in rows[2 * number : 2 * number + 2]]
        solved = "\n\n".join(f"{one['question']}\n{one['answer']}" for one in problems)
        code = "\n".join(FUNCTIONS[(PROMPTS * seed + number + step) % len(FUNCTIONS)] for step in range(2))
        text = template.format(solved=solved, question=problems[0]["question"], code=code)
        messages = [{"role": "user", "content": text}]
        prompt = Context(np.array(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]))
        for sample in range(SAMPLES):
            sampling = Sampling(SHORT if sample else 8 * SHORT, temperature=temperature)
            requests.append(Request(len(requests), prompt, sampling, seed=100 * seed + len(requests)))
    return requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with_the_workers_malloc()
    print(describe_machine())
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k_rows(Path(folder))
    engines = [rollout_on(MODEL_NAME, context=1024, max_draft_tokens=most) for most in (0, 8)]
    table = []
    for name, (template, temperature) in CASES.items():
        seconds, equal, before = ([], []), 0, engines[1].counters()
        for seed in range(rounds):
            requests, samples = requests_for(template, temperature, rows[4 * seed :], tokenizer, seed), []
            for engine, times in zip(engines, seconds, strict=True):
                start = time.perf_counter()
                samples.append(tokens_of(generate(engine, requests)))
                times.append(time.perf_counter() - start)
            equal += sum(samples[0][id] == samples[1][id] for id in samples[0])
        counted = engines[1].counters() - before
        by_round = ", ".join(f"{off / on:.2f}" for off, on in zip(*seconds, strict=True))
        off, on = map(mean, seconds)
        accepted = f"{counted['accepted_draft_tokens']} of {counted['draft_tokens']}"
        same = f"{equal} of {rounds * len(requests)}"
        table.append([name, f"{off:.1f}", f"{on:.1f}", f"{off / on:.2f} ({by_round})", accepted, same])
    print_table(("Case", "Off s", "On s", "Speed-up (by round)", "Guesses accepted", "Equal responses"), table)


if __name__ == "__main__":
    main()
