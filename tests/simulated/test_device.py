"""The simulated device catches a fault of each kind, and passes the right form of the same code."""

import threading

import pytest
import torch
import torch.distributed as dist

from tests import plain
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.tiny import save_model
from verl_lite import load_config
from verl_lite.controller import WorkerDict, register
from verl_lite.devices.memory import fixed_segments
from verl_lite.rollout.hf import graphs
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import Sampling, generate
from verl_lite.workers.group import start_workers

pytestmark = pytest.mark.simulated
CUDA = torch.device("cuda")


class Caller:
    @register(slow=True)
    def call(self, function, *args):
        try:
            return function(*args)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


@pytest.fixture(scope="module")
def on_a_worker(cards):
    """Its card has no grouped product."""
    settings = ["trainer.device=cuda", "trainer.n_gpus_per_node=2"]
    settings += ["actor_rollout_ref.model.external_lib=tests.simulated.plugin"]
    with start_workers(
        load_config([*settings, "ray_kwargs.ray_init.runtime_env.env_vars.SIMULATED_GPU=A100"])
    ) as group:
        group.add_role("caller", Caller)
        yield lambda *call: group["caller"].call(*call)[0]


def ones():
    return torch.ones(4, device=CUDA)


def captured(work, mode="global"):
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(), capture_error_mode=mode):
        work()


def mixed_devices(is_faulty):
    ones() + (torch.ones(4) if is_faulty else torch.tensor(1.0))


def mixed_devices_in_backward(is_faulty):
    weight = ones().requires_grad_()
    weight.register_hook(lambda gradient: gradient * (torch.ones(4) if is_faulty else ones()))
    weight.square().sum().backward()


def numpy_on_the_device(is_faulty):
    (ones() if is_faulty else ones().cpu()).numpy()


def wait_in_a_capture(is_faulty):
    values = ones()
    captured(lambda: values.sum().item() if is_faulty else values.sum())


def unpinned_copy_in_a_capture(is_faulty):
    source, target = torch.ones(4, pin_memory=not is_faulty), ones()
    captured(lambda: target.copy_(source, non_blocking=True))


def query_beside_a_capture(is_faulty):
    def query():
        with pytest.raises(torch.AcceleratorError) if is_faulty else torch.no_grad():
            torch.cuda.Event().query()

    thread = threading.Thread(target=query)
    captured(lambda: (thread.start(), thread.join()), "global" if is_faulty else "thread_local")


def read_across_streams(is_faulty):
    side, values = torch.cuda.Stream(), ones()
    if not is_faulty:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()


def host_reads_a_copy_in_flight(is_faulty):
    copy = ones().to("cpu", non_blocking=True)
    if not is_faulty:
        torch.cuda.current_stream().synchronize()
    copy.numpy()


def more_than_the_card_holds(is_faulty):
    ones().untyped_storage().resize_(100 << 30 if is_faulty else 100)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (mixed_devices, "found at least two devices"),
        (mixed_devices_in_backward, "found at least two devices"),
        (numpy_on_the_device, "can't convert cuda:0 device type tensor to numpy"),
        (wait_in_a_capture, "invalidated by aten._local_scalar_dense"),
        (unpinned_copy_in_a_capture, "invalidated by a copy between the device and unpinned memory"),
        (query_beside_a_capture, "invalidated by Event.query"),
        (read_across_streams, "did not wait for aten.ones"),
        (host_reads_a_copy_in_flight, "Tensor.numpy on the host did not wait for aten._to_copy"),
        (more_than_the_card_holds, "OutOfMemoryError"),
    ],
)
def test_a_planted_fault_is_caught(fault, message, on_a_worker):
    assert message in on_a_worker(fault, True)
    assert on_a_worker(fault, False) is None


def watchdog_polls_during_a_capture():
    """As in vLLM's captures with tensor parallelism, a collective came just before."""
    dist.all_reduce(ones())
    queue, answers = WorkerDict.current()._recorder._device, []
    thread = threading.Thread(target=lambda: answers.append(queue.unreached()))
    captured(lambda: (thread.start(), thread.join()))
    return answers


def test_the_watchdog_spoils_no_capture(on_a_worker):
    assert on_a_worker(watchdog_polls_during_a_capture) == [{}]


def process_settings():
    with fixed_segments(CUDA):
        for_vllm = torch._C._accelerator_getAllocatorSettings()
    return torch.backends.cuda.cudnn_sdp_enabled(), for_vllm, torch._C._accelerator_getAllocatorSettings()


def test_a_worker_has_no_cudnn_attention_and_expandable_segments_except_for_vllm(on_a_worker):
    assert on_a_worker(lambda: torch._C._accelerator_getAllocatorSettings()) == "expandable_segments:True"
    assert on_a_worker(process_settings) == (False, "expandable_segments:False", "expandable_segments:True")


def decode_with_experts(folder, requests):
    graphs.MOST_COPIED_EXPERT_BYTES = 8 * 2 * (3 * 128 * 128 * 4)  # Eight rows, with two experts each.
    rollout = rollout_on(folder, FastPaths(True, False, graphs.CudaGraphs()), CUDA)
    return generate(rollout, requests), rollout.fast_paths, [rows for rows, *_ in rollout.decoder._captured]


def test_experts_keep_their_graphs_for_few_rows_on_a_card_with_no_grouped_product(on_a_worker, tmp_path):
    model, requests = save_model(tmp_path, "mixtral", initializer_range=0.1), groups(Sampling(5))
    completions, paths, captured_rows = on_a_worker(decode_with_experts, model, requests)
    assert (paths, captured_rows) == (["Triton attention", "CUDA graphs"], [8])
    assert_as_expected(requests, completions, [plain.load(model)])
