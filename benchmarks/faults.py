"""How soon faults are reported, whether the right rank is named, and what the watchdog costs."""

import io
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing, redirect_stdout

import psutil
import ray

from benchmarks.measure import print_table, run_parts
from tests.controller.faulty import FAULTS, Faulty
from tests.runs import ENDLESS, VARIED, Run, alive, launched, process_tree, send, wait_until
from tests.tiny import Tiny
from verl_lite import RayPPOTrainer, RewardError, WorkerError, load_config
from verl_lite.config.rewards import RewardConfig
from verl_lite.controller import RayWorkerGroup, WatchdogConfig, cluster
from verl_lite.reward.pool import RewardPool, RewardRequest

LIMIT_S = 5
PLAIN_WAIT_S = 10
ON_TWO_WORKERS = (*VARIED, ENDLESS, "trainer.n_gpus_per_node=2")
REWARD_FAULTS = {"hangs": "time.sleep(600)", "crashes": "os.abort()", "returns_nan": "return float('nan')"}


def since(note):
    return time.time() - float(note.read_text())


def latencies(folder):
    """From the moment of the fault on rank 1 of 2 to the exception in the driver."""
    note, rows = folder / "fault-time", []
    for fault in FAULTS:
        watchdog = WatchdogConfig(stall_timeout_s=LIMIT_S)
        with RayWorkerGroup({"role": Faulty}, workers_per_node=2, watchdog=watchdog) as group:
            try:
                group["role"].work(fault, note)
                ours = ["not noticed", ""]
            except WorkerError as error:
                ours = [
                    f"{since(note):.2f}",
                    f"{error.failure.kind}, rank {error.failure.rank}".removesuffix(", rank None"),
                ]
        rows.append([fault, *ours, with_plain_ray(fault, note)])
    for name, body in REWARD_FAULTS.items():
        file = folder / f"{name}.py"
        file.write_text(
            f"import os, time\ndef f(solution_str):\n open('{note}', 'w').write(str(time.time()))\n {body}\n"
        )
        config = RewardConfig(timeout_s=LIMIT_S, custom_reward_function={"path": str(file), "name": "f"})
        with closing(RewardPool(config)) as pool:
            error = pool.submit([RewardRequest("source", "text", "", {}, "row 1")]).exception()
            assert isinstance(error, RewardError)
            rows.append([f"reward {name}", f"{since(note):.2f}", error.failure.kind, ""])
    print_table([f"Fault (limits of {LIMIT_S} s)", "Seconds", "Report", "Plain `ray.get`"], rows)


def with_plain_ray(fault, note):
    @ray.remote(num_cpus=0, runtime_env={"env_vars": cluster.private_worker_env()})
    class Plain:
        def join(self, rank, store):
            import torch.distributed as dist

            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            self.role = Faulty()
            return os.getpid()

        def work(self):
            self.role.work(fault, note)

    actors, store = [Plain.remote(), Plain.remote()], note.with_name(f"store-{list(FAULTS).index(fault)}")
    pids = ray.get([actor.join.remote(rank, store) for rank, actor in enumerate(actors)])
    processes = list(map(psutil.Process, pids))
    try:
        ray.get([actor.work.remote() for actor in actors], timeout=PLAIN_WAIT_S)
        return "not noticed"
    except ray.exceptions.GetTimeoutError:
        return f"nothing in {PLAIN_WAIT_S} s"
    except ray.exceptions.RayError as error:
        return f"{since(note):.2f} s, `{type(error).__name__}`"
    finally:
        send(processes, signal.SIGKILL)


def healthy(_folder, calls=1000):
    """Calls with uneven ranks, a stall limit of 2 s, and a busy process for each core."""
    load = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    draw = random.Random(0)
    try:
        with RayWorkerGroup({"role": Faulty}, workers_per_node=2, watchdog=WatchdogConfig(stall_timeout_s=2)) as group:
            sums = [group["role"].uneven([draw.expovariate(50), draw.expovariate(50)]) for _ in range(calls)]
    finally:
        send(load, signal.SIGKILL)
    print(f"{sums.count([3, 3])} of {calls} calls passed.")


def kills(folder, count=50):
    """SIGKILL at a random moment of a PPO run. Every fifth falls while the models load."""
    tiny = Tiny.create(folder / "tiny")
    results = [kill_a_run(tiny, Run(folder / str(number)), number % 5 == 0) for number in range(count)]
    right, reported, gone, methods = zip(*results, strict=True)
    print(f"{sum(right)} of {count} reports name the right rank, the slowest after {max(reported):.2f} s.")
    print(f"All workers were gone after at most {max(gone):.2f} s. The kills fell in: {dict(Counter(methods))}")


def kill_a_run(tiny, run, while_loading):
    rank, killed_at = random.randrange(2), []

    def kill():
        wait_until(lambda: (run.folder / "workers.json").exists() if while_loading else run.metrics)
        time.sleep(random.uniform(0, 2))
        killed_at.append(time.monotonic())
        os.kill(run.pids[rank], signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    try:
        train(tiny.overrides(run.folder, *ON_TWO_WORKERS, "algorithm.adv_estimator=gae", "trainer.test_freq=2"))
    except WorkerError as error:
        failure, reported = error.failure, time.monotonic() - killed_at[0]
    wait_until(lambda: not any(map(alive, run.pids)))
    right = (failure.kind, failure.rank, failure.signal) == ("died", rank, "SIGKILL")
    return right, reported, time.monotonic() - killed_at[0], failure.method


def train(overrides, config_name="ppo_trainer"):
    with redirect_stdout(io.StringIO()):
        RayPPOTrainer(load_config(overrides, config_name)).fit()


def saves(folder, count=20):
    """SIGKILL during a save, of a worker and of the driver in turn, with one checkpoint kept."""
    tiny, run = Tiny.create(folder / "tiny"), Run(folder / "run")
    logs = [kill_during_a_save(tiny, run, number % 2) for number in range(count + 1)]
    resumed = sum("Resumed from" in log and "damaged" not in log for log in logs)
    steps = [line["step"] for line in run.metrics]
    print(f"{resumed} of {count} resumed. Each step is logged once: {steps == list(range(1, len(steps) + 1))}.")


def kill_during_a_save(tiny, run, kills_the_driver):
    log, steps = tiny.folder / "log", len(run.metrics)
    settings = [*ON_TWO_WORKERS, "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    with launched(tiny.overrides(run.folder, *settings), log) as process:
        wait_until(lambda: len(run.metrics) > steps + 2, explain=log.read_text)
        everything, victim = process_tree(process.pid), process.pid if kills_the_driver else random.choice(run.pids)
        time.sleep(random.uniform(0, 0.3))
        while not any(run.folder.glob(".unfinished*")):
            time.sleep(random.uniform(0, 0.3))
        os.kill(victim, signal.SIGKILL)
        process.wait(60)
        send(everything, signal.SIGKILL)
    return log.read_text()


def recovery(folder):
    """A worker of the tiny model is killed. Once the run has recovered, its driver gets a signal."""
    tiny, signals = Tiny.create(folder / "tiny"), (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
    rows = [recover_and_end(tiny, Run(folder / number.name), number) for number in signals]
    print_table(["From the death to two more steps, s", "Signal", "Workers gone after, s"], rows)


def recover_and_end(tiny, run, signal_number):
    settings = [*ON_TWO_WORKERS, "trainer.save_freq=1", "trainer.max_restarts=1"]
    with launched(tiny.overrides(run.folder, *settings), tiny.folder / "log") as process:
        wait_until(lambda: len(run.metrics) > 2)
        os.kill(run.pids[1], signal.SIGKILL)
        steps = len(run.metrics)
        recovered = seconds_until(lambda: len(run.metrics) > steps + 1)
        everything, pids = process_tree(process.pid), run.pids
        process.send_signal(signal_number)
        gone = seconds_until(lambda: not any(map(alive, pids)))
        process.wait(60)
        send(everything, signal.SIGKILL)
    return f"{recovered:.1f}", signal_number.name, f"{gone:.2f}"


def seconds_until(condition):
    start = time.monotonic()
    wait_until(condition)
    return time.monotonic() - start


def cost(folder):
    """CPU time of the watchdog's thread over six steps of the quick start, against their wall time."""
    samples = []

    def sample_after(steps):
        wait_until(lambda: len(Run(folder).metrics) >= steps)
        (thread,) = (one for one in threading.enumerate() if one.name == "watchdog")
        samples.append((time.monotonic(), time.clock_gettime(time.pthread_getcpuclockid(thread.ident))))

    threading.Thread(target=lambda: list(map(sample_after, (1, 7))), daemon=True).start()
    train(
        ["data.val_files=null", "trainer.total_training_steps=8", f"trainer.default_local_dir={folder}"], "quickstart"
    )
    (start, cpu_before), (end, cpu_after) = samples
    print(f"The watchdog takes {(cpu_after - cpu_before) / (end - start):.2%} of a step.")


if __name__ == "__main__":
    run_parts([latencies, healthy, kills, saves, recovery, cost], __doc__)
