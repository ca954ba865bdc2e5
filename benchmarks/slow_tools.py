"""What waiting for tools adds to a step, with a plain function and with an environment."""

from statistics import median

from benchmarks.measure import TRAINER, print_table, run_parts, watch_run
from tests.agents.chat import MULTI_TURN, chat_overrides
from tests.runs import ROLLOUT
from tests.tiny import Tiny

CODE = """
import time, verl_lite

@verl_lite.function_tool
def look() -> str:
    "Waits."
    return time.sleep({seconds}) or "a"

@verl_lite.register_tool_parser("always")
def always(text):
    return [{{"name": "look"}}]

class Waits:
    def step(self, reply):
        self.turns = getattr(self, "turns", 0) + 1
        return (look(), 0, False) if self.turns == 1 else (None, len(reply), True)
"""


def one_second(folder):
    """256 episodes of two turns on the tiny model. Between the turns, blocking code sleeps for 0 s or for 1 s."""
    tiny, code, rows = Tiny.create(folder / "tiny"), folder / "waits.py", []
    common = [*chat_overrides(folder), "data.train_batch_size=32", f"{ROLLOUT}.n=8", "trainer.total_training_steps=5"]
    kinds = {
        "function": f"{{function_tool_path: {code}, format: always, max_assistant_turns: 2}}",
        "environment": f"{{environment: {{path: {code}, name: Waits}}}}",
    }
    for kind, settings in kinds.items():
        times = []
        for seconds in (0, 1):
            code.write_text(CODE.format(seconds=seconds) + "#" * seconds)  # A new size outdates the cached bytecode.
            run = folder / f"{kind}-{seconds}"
            lines = watch_run([*TRAINER, *tiny.overrides(run, *common, f"{MULTI_TURN}={settings}")], run).metrics
            times.append(median(line["timing_s/step"] for line in lines))
        rows.append([kind, *(f"{value:.2f}" for value in (*times, times[1] - times[0]))])
    print_table(["Kind", "Instant, s", "Sleeps 1 s, s", "Added, s"], rows)


if __name__ == "__main__":
    run_parts([one_second], __doc__)
