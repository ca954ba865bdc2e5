"""Two hosts with a real link between them, each with a name that resolves to 127.0.1.1, as on Debian."""

import json
import secrets
from contextlib import closing

import pytest

from tests.runs import wait_until
from tests.slurm.sandbox import Sandbox, require, steps_done
from tests.slurm.test_existing_ray import start_node

pytestmark = pytest.mark.slurm
LINKED = ("10.77.0.1", "10.77.0.2")
WITNESS = """
import json, os, pathlib
names = ("GLOO_SOCKET_IFNAME", "NCCL_DEBUG", "HF_TOKEN", "VLLM_HOST_IP", "MINE")
seen = json.dumps(list(map(os.getenv, names)))
pathlib.Path(__file__).with_name(f"seen-{os.environ.get('RANK')}.json").write_text(seen)
def compute_score(): return 0
"""


@pytest.fixture(scope="module")
def head():
    """Its cluster has no token. Each host also has an interface `island`, on which it reaches nobody."""
    require("mount")
    with closing(Sandbox()) as first, closing(Sandbox()) as second:
        first.run("ip", "link", "add", "link0", "type", "veth", "peer", "name", "link1", "netns", second.holder_pid)
        for number, (host, address) in enumerate(zip((first, second), LINKED, strict=True)):
            host.run("ip", "link", "add", "island", "type", "veth", "peer", "name", "shore")
            for name, its_address in ((f"link{number}", address), ("island", f"10.88.0.{number + 1}")):
                host.run("sh", "-c", f"ip addr add {its_address}/24 dev {name} && ip link set {name} up")
            host.env |= {"RAY_AUTH_MODE": "disabled", "PYTHONPATH": first.env["PYTHONPATH"], "RAY_worker_niceness": "0"}
            (hosts := host.folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 host{number}\n")
            rename = f'hostname host{number} && mount --bind {hosts} /etc/hosts && exec "$@"'
            role = [f"--address={LINKED[0]}:6379"] if number else ["--head", "--include-dashboard=false"]
            start_node(host, address, *role, prefix=["unshare", "--uts", "--mount", "sh", "-c", rename, "-"])
        (first.folder / "witness.py").write_text(WITNESS)
        yield first


def train(head, tiny, run, *more, **env):
    log, overrides = run.with_name("log"), tiny.overrides(run, "trainer.nnodes=2", *more)
    env["RAY_ADDRESS"] = f"{LINKED[0]}:6379"
    return head.start("python", "-m", "verl_lite.main_ppo", *overrides, log=log, env=env).wait(180), log.read_text()


def test_gloo_takes_the_interface_of_rays_address_and_the_drivers_variables_arrive(head, tiny, tmp_path):
    more = ["actor_rollout_ref.model.external_lib=witness", "+ray_kwargs.ray_init.runtime_env.env_vars.MINE=1"]
    more.append(f"reward.custom_reward_function.path={head.folder}/witness.py")
    code, log = train(head, tiny, tmp_path / "run", *more, NCCL_DEBUG="WARN", HF_TOKEN="t", VLLM_HOST_IP="10.0.0.9")
    assert (code, steps_done(tmp_path / "run")) == (0, 2), log
    seen = {rank: json.loads((head.folder / f"seen-{rank}.json").read_text()) for rank in (0, 1, None)}
    assert [seen[0], seen[1]] == [[f"link{rank}", "WARN", "t", LINKED[rank], "1"] for rank in (0, 1)]
    assert seen[None][-1] == "1"  # The reward process.


def test_an_interface_that_reaches_nobody_is_named_before_a_model_loads(head, tiny, tmp_path):
    code, log = train(head, tiny, tmp_path / "run", "watchdog.stall_timeout_s=10", GLOO_SOCKET_IFNAME="island")
    failure = json.loads((tmp_path / "run" / "failure.json").read_text())
    assert (code, failure["method"]) == (3, "connecting"), log
    for rank, address in enumerate(LINKED):
        assert f"rank {rank} on host{rank} ({address}): GLOO_SOCKET_IFNAME=island" in failure["message"]
        assert f"link{rank} ({address}" in failure["message"]


def test_a_launch_as_a_ray_job(tiny, tmp_path):
    require()
    with closing(Sandbox()) as sandbox:
        sandbox.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        start_node(sandbox, "127.0.0.2", "--head", "--dashboard-agent-listen-port=52365")
        trainer = ["python", "-m", "verl_lite.main_ppo", *tiny.overrides(tmp_path, "trainer.n_gpus_per_node=2")]
        submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", *trainer]
        wait_until(lambda: "[]" in sandbox.run("ray", "job", "list", submit[3], check=False), 60)
        output = sandbox.run(*submit)
        assert "succeeded" in output and "step 2/2" in output and steps_done(tmp_path) == 2, output


def test_a_disk_that_fills_during_a_save_is_named(tiny, tmp_path):
    require("mount")
    with closing(Sandbox()) as sandbox:
        trainer = ["python", "-m", "verl_lite.main_ppo", *tiny.overrides(tmp_path / "run", "trainer.save_freq=1")]
        script = 'mount -t tmpfs -o size=4m tmpfs "$0" && "$@" 2>&1; echo "exit $?"; ls -A "$0/run"'
        output, _, files = sandbox.run("unshare", "--mount", "sh", "-c", script, tmp_path, *trainer).partition("exit 3")
    assert f"No space left on device: the disk at {tmp_path} has no room" in output.splitlines()[-1], output
    assert "needs about 2,397,696 bytes, and 1," in output.splitlines()[-1]
    assert {"failure.json", "global_step_1"} <= set(files.split()) and "unfinished" not in files
