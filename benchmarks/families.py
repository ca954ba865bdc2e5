"""A GRPO step of tiny models of one size: 16 prompts with 8 responses each, on one worker."""

import random
from statistics import median

from benchmarks.measure import print_table, run_parts
from benchmarks.scaling import tiny_run
from tests.models.families import save_family
from tests.runs import MODEL, ROLLOUT
from tests.tiny import Tiny, save_rows

NAMES = ("Qwen3-MoE", "Qwen3.5", "DeepSeek-V3", "gpt-oss")
ROUNDS = 2


def compare(tiny, names, *settings):
    """The families take turns, so that the machine's drift falls on all. A run's first step warms up."""
    lines = {name: [] for name in names}
    settings = ["data.train_batch_size=16", f"{ROLLOUT}.n=8", *settings]
    for turn, name in enumerate(names * ROUNDS):
        model = save_family(tiny.folder / f"model-{turn}", name, max_position_embeddings=1024)
        lines[name] += tiny_run(tiny, f"run-{turn}", *settings, f"{MODEL}.path={model}").metrics[1:]
    metrics = ("response_length/mean", "timing_s/gen", "timing_s/update_actor", "timing_s/step")
    figures = {name: [median(line[metric] for line in lines[name]) for metric in metrics] for name in names}
    rows = [
        [name, *(f"{one:.2f}" for one in own), f"{own[-1] / figures[names[0]][-1]:.1f}"]
        for name, own in figures.items()
    ]
    print_table(["Family", "Tokens a response", "Generate s", "Update s", "Step s", f"Times {names[0]}'s"], rows)


def short_prompts(folder):
    """Prompts of up to 8 tokens, and responses of 32."""
    settings = ["data.max_response_length=32", f"{ROLLOUT}.ignore_eos=true", "trainer.total_training_steps=6"]
    compare(Tiny.create(folder), NAMES, *settings, f"data.train_files={folder}/uneven.jsonl")


def long_prompts(folder):
    """Prompts of 512 tokens, and responses that end by chance, within 64 tokens."""
    draw = random.Random(0)
    rows = save_rows(folder / "long.jsonl", [draw.choices("abcdefg", k=511) for _ in range(64)])
    settings = ["data.max_prompt_length=512", "data.max_response_length=64", "trainer.total_training_steps=4"]
    # So hot, each random model draws its tokens evenly, and the families' responses are as long.
    settings += [f"{ROLLOUT}.temperature=1000"]
    compare(Tiny.create(folder), NAMES[:2], *settings, f"data.train_files={rows}")


if __name__ == "__main__":
    run_parts([short_prompts, long_prompts], __doc__)
