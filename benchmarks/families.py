"""A GRPO step of tiny models of one size: 16 prompts with 8 responses of 32 tokens each, on one worker."""

from statistics import median

from benchmarks.measure import print_table, run_parts
from benchmarks.scaling import tiny_run
from tests.models.families import save_family
from tests.runs import MODEL, ROLLOUT
from tests.tiny import Tiny

NAMES = ("Qwen3-MoE", "Qwen3.5", "DeepSeek-V3", "gpt-oss")
ROUNDS = 2


def step_times(folder):
    """The families take turns, so that the machine's drift falls on all. A run's first step warms up."""
    tiny, lines = Tiny.create(folder), {name: [] for name in NAMES}
    settings = ["data.train_batch_size=16", f"{ROLLOUT}.n=8", "data.max_response_length=32"]
    settings += [f"{ROLLOUT}.ignore_eos=true", "trainer.total_training_steps=6"]
    settings += [f"data.train_files={folder}/uneven.jsonl"]
    for turn, name in enumerate(NAMES * ROUNDS):
        model = save_family(folder / f"model-{turn}", name)
        lines[name] += tiny_run(tiny, f"run-{turn}", *settings, f"{MODEL}.path={model}").metrics[1:]
    phases = ("gen", "update_actor", "step")
    times = {name: [median(line[f"timing_s/{phase}"] for line in lines[name]) for phase in phases] for name in NAMES}
    rows = [
        [name, *(f"{one:.2f}" for one in seconds), f"{seconds[-1] / times[NAMES[0]][-1]:.1f}"]
        for name, seconds in times.items()
    ]
    print_table(["Family", "Generate s", "Update s", "Step s", f"Times {NAMES[0]}'s"], rows)


if __name__ == "__main__":
    run_parts([step_times], __doc__)
