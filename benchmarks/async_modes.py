"""What running ahead gains in speed, and whether the quick start still learns."""

from itertools import accumulate
from statistics import mean

import numpy as np

from benchmarks.measure import TRAINER, print_table, run_parts, watch_run
from tests.runs import ACTOR, ASYNC_MODES, ROLLOUT, ROOT, VARIED, ahead
from tests.tiny import Tiny, save_rows
from verl_lite.tracking.statistics import standard_error

AHEAD = 4
SEEDS = (1, 2, 3)
MODES = {"sync": [], **{mode: ahead(mode, AHEAD) for mode in ASYNC_MODES}}
WORST = "training/off_policy/trajectory_staleness_worst/max"
SCORE = "val-core/addition/reward/mean@2"


def compare(tiny, steps, *settings):
    """The time is that of all steps, so it includes filling the pipeline and draining it."""
    seconds, rows = {}, []
    for mode, keys in MODES.items():
        run, length = tiny.folder / mode, f"trainer.total_training_steps={steps}"
        lines = watch_run([*TRAINER, *tiny.overrides(run, *VARIED, *settings, *keys, length)], run).metrics
        seconds[mode] = mean(line["timing_s/step"] for line in lines)
        lengths = (
            mean(line["response_length/mean"] for line in lines),
            max(line["response_length/max"] for line in lines),
        )
        worst = max(line.get(WORST, 0) for line in lines)
        rows.append(
            [mode, f"{seconds[mode]:.2f}", f"{seconds['sync'] / seconds[mode]:.1f}", worst, *map(round, lengths)]
        )
    print_table(["Mode", "Step s", "Speed-up", "Worst staleness", "Mean length", "Longest"], rows)


def slow_rewards(folder):
    """One prompt in eight has a reward that awaits 3 s. The tiny model, 8 prompts a step, 4 batches ahead."""
    tiny = Tiny.create(folder / "tiny")
    prompts = save_rows(folder / "prompts.jsonl", [letter + "ab" for letter in "abcdefag" * 24])
    reward = ["reward.custom_reward_function={name: slow_for_g, reward_kwargs: {seconds: 3}}"]
    compare(tiny, 24, f"data.train_files={prompts}", *reward)


def long_tail(folder):
    """A random model with 40 words stops after each token with about one chance in 40, so lengths are geometric."""
    tiny = Tiny.create(folder / "tiny", vocab_size=40, max_position_embeddings=512)
    compare(tiny, 24, "data.max_response_length=400", f"{ACTOR}.optim.lr=0", f"{ROLLOUT}.n=2")


def learning(folder):
    """The quick start in each mode, on three seeds. It draws docs/async.png."""
    runs = {mode: [] for mode in MODES}
    for seed in SEEDS:
        for mode, results in runs.items():
            run = folder / f"{mode}-{seed}"
            settings = [f"trainer.seed={seed}", f"trainer.default_local_dir={run}", *MODES[mode]]
            settings += ["trainer.val_before_train=false", "trainer.test_freq=24"]
            results.append(watch_run([*TRAINER, "--config-name", "quickstart", *settings], run).metrics)
            print(mode, seed, f"{results[-1][-1][SCORE]:.3f}", flush=True)
    ends = {mode: [lines[-1][SCORE] for lines in results] for mode, results in runs.items()}
    rows = [[mode, *(f"{score:.3f}" for score in (*scores, mean(scores)))] for mode, scores in ends.items()]
    print_table(["Mode", *(f"Seed {seed}" for seed in SEEDS), "Mean"], rows)
    for mode in ASYNC_MODES:
        gaps = np.subtract(ends[mode], ends["sync"]).tolist()
        print(f"\nThe gap of {mode} is {mean(gaps):+.3f}, with a standard error of {standard_error(gaps):.3f}.")
    draw_curves(runs)


def draw_curves(runs):
    from matplotlib.figure import Figure

    figure = Figure((9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for number, (mode, results) in enumerate(runs.items()):
        rewards = np.array([[line["critic/score/mean"] for line in lines] for lines in results])
        seconds = np.mean([list(accumulate(line["timing_s/step"] for line in lines)) for lines in results], 0)
        for axes, x in ((by_step, np.arange(len(seconds)) + 1), (by_time, seconds)):
            axes.plot(x, rewards.mean(0), color=f"C{number}", label=f"{mode}, {AHEAD} ahead" if number else mode)
            axes.fill_between(x, rewards.min(0), rewards.max(0), color=f"C{number}", alpha=0.15, linewidth=0)
    by_step.set(xlabel="Step", ylabel="Training reward")
    by_time.set(xlabel="Seconds of training")
    by_step.legend(frameon=False)
    figure.savefig(ROOT / "docs" / "async.png", dpi=90)


if __name__ == "__main__":
    run_parts([slow_rewards, long_tail, learning], __doc__)
