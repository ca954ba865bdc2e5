"""Builds vLLM's engine inside a trainer's process. vLLM's private names are used here and in `weights.py`."""

import copy
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import nn

from verl_lite.config.roles import ACTOR, PretrainedConfig, RolloutConfig
from verl_lite.devices.memory import GIB
from verl_lite.models.loading import quantization_of

log = logging.getLogger("verl_lite")
RETURN_ROUTES = "enable_return_routed_experts"
NO_ROUTES = "vLLM cannot report its routing with these settings, so none is replayed."
DEFAULT_CPU_CACHE_GIB = 1
# The user's own values win.
DEFAULT_ENV = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Like the custom all-reduce, these need to see the other ranks' GPUs, and each rank sees only its own.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    # vLLM's warm-up would build this sampler, for minutes. Requests with a seed, as ours all have, never use it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def build_llm(arguments: dict[str, Any], model: nn.Module) -> Any:
    """`model` is of the same classes as the trainer's."""
    for name, value in DEFAULT_ENV.items():
        os.environ.setdefault(name, value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    _use_no_named_shared_memory()
    _keep_plain_weights_on_cpu()
    threads = torch.get_num_threads()
    with warnings.catch_warnings(action="ignore", category=FutureWarning), _classes_kept_usable(model):
        try:
            llm = LLM(**arguments)
        except ValueError as error:
            # vLLM refuses some settings before it has built anything, and some kernels only afterwards.
            if arguments.get(RETURN_ROUTES) and re.search("AuxOutput|return-routed-experts", str(error)):
                log.warning(NO_ROUTES)
                llm = LLM(**arguments | {RETURN_ROUTES: False})
            else:
                if arguments.get(RETURN_ROUTES):
                    error.add_note(f"If this is about routed experts, set {ACTOR}.router_replay.mode=disabled.")
                raise
    torch.set_num_threads(threads)  # vLLM changes it on CPU.
    return llm


def engine_arguments(
    source: PretrainedConfig, config: RolloutConfig, device: torch.device, dtype: torch.dtype, context: int
) -> dict[str, Any]:
    cache_bytes = None  # vLLM then sizes its cache by `gpu_memory_utilization`.
    if config.kv_cache_gb:
        cache_bytes = int(config.kv_cache_gb * GIB)
    elif device.type == "cpu":
        cache_bytes = int(DEFAULT_CPU_CACHE_GIB * GIB)
    batched_tokens = max(config.max_num_batched_tokens, config.max_num_seqs)
    if not config.enable_chunked_prefill:
        batched_tokens = max(batched_tokens, context)
    arguments = {
        "model": source.path,
        "dtype": dtype,
        "trust_remote_code": source.trust_remote_code,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # Or the model's own sampling defaults would apply.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "disable_custom_all_reduce": True,
        "logprobs_mode": "raw_logprobs",
        "max_model_len": context,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": batched_tokens,
        "enable_chunked_prefill": config.enable_chunked_prefill,
        "enable_prefix_caching": config.enable_prefix_caching,
        "enable_sleep_mode": device.type == "cuda" and config.free_cache_engine,
        "enforce_eager": config.enforce_eager or device.type == "cpu",
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "kv_cache_memory_bytes": cache_bytes,
        "seed": 0,
    }
    arguments |= config.engine_kwargs.vllm

    compilation = arguments.get("compilation_config") or {}
    if isinstance(compilation, int):
        compilation = {"mode": compilation}
    if isinstance(compilation, dict):
        passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
        arguments["compilation_config"] = compilation | {"pass_config": passes}
    return arguments


def route_arguments(config: RolloutConfig) -> dict[str, Any]:
    """What makes vLLM report each token's experts."""
    # Each rank of our engines has a scheduler that would wait for routes, and only the first rank collects them.
    if config.tensor_model_parallel_size > 1:
        log.warning(NO_ROUTES)
        return {}
    # A step that was scheduled ahead would still be unread at a weight sync, which vLLM then refuses.
    return {RETURN_ROUTES: True, "async_scheduling": False}


@contextmanager
def config_folder(source: PretrainedConfig, config: Any, context: int) -> Iterator[str | None]:
    """A folder with the trainer's own config.json, where that is not the checkpoint's.

    vLLM's overrides would replace what ours merge, and cannot remove a quantization. Nor does it extend the context
    by YaRN's factor, as transformers does.
    """
    stated_context = getattr(config.get_text_config(), "max_position_embeddings", None) or context
    is_too_short = stated_context < context
    if not (source.override_config or quantization_of(source) or is_too_short):
        yield None
        return
    config = copy.deepcopy(config)
    if is_too_short:
        config.get_text_config().max_position_embeddings = context
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        yield folder


class LogitScale:
    """Divides the model's logits by `temperature` before vLLM's sampler sees them.

    vLLM's raw log-probs then hold the temperature but not top-k or top-p, so they show which tokens those have kept.
    """

    def __init__(self, model: Any) -> None:
        self.temperature = 1.0
        self.was_applied = False
        self._compute_logits = model.compute_logits
        model.compute_logits = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_applied = True
        logits = self._compute_logits(*args, **kwargs)
        if logits is None or self.temperature == 1:
            return logits
        return logits.float().div_(self.temperature)  # vLLM has set no memory aside for a second copy.


def repack_output_layer(model: Any) -> None:
    """On CPU, vLLM multiplies by a packed copy of the weight, and a reload renews no copy of a tied weight."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":  # A multimodal model has it inside its language model.
            module.quant_method.process_weights_after_loading(module)


def forget_expert_kernels(model: Any) -> None:
    """On CPU a reload packs the experts' weights only where it has to build their kernel, which reads them packed."""
    for module in model.modules():
        quant_method = getattr(module, "quant_method", None)
        if getattr(quant_method, "moe_kernel", None) is not None:
            module.quant_method.moe_kernel = None


def drawn_so_far(engine: Any, name: str) -> tuple[Sequence[int], Sequence[Any]]:
    """A running request's tokens and log-probs, from vLLM's own state.

    An in-process engine returns nothing for an aborted request, and streaming would cost Python for every token.
    """
    state = engine.output_processor.request_states[name]
    return state.detokenizer.output_token_ids, state.logprobs_processor.logprobs


def routes_so_far(engine: Any, name: str) -> np.ndarray | None:
    chunks = engine.output_processor.request_states[name].routed_experts_chunks
    return np.concatenate(chunks) if chunks else None


def pool_bytes() -> int:
    """What sleeping gives back to the device. torch goes on counting it as allocated."""
    from vllm.device_allocator.cumem import CuMemAllocator

    return int(CuMemAllocator.get_instance().get_current_usage())


def _keep_plain_weights_on_cpu() -> None:
    """vLLM would keep only a packed copy of a weight, which cannot be read to prove that the sync brought it."""
    from vllm.model_executor.layers import utils

    pack = getattr(utils.dispatch_cpu_unquantized_gemm, "__wrapped__", utils.dispatch_cpu_unquantized_gemm)

    @wraps(pack)
    def pack_and_keep(layer: Any, remove_weight: bool) -> Any:
        return pack(layer, remove_weight=False)

    utils.dispatch_cpu_unquantized_gemm = pack_and_keep


def _use_no_named_shared_memory() -> None:
    """A killed worker cannot remove its segments from /dev/shm, and on CPU their names are the same in every run.

    vLLM has no setting for either kind. Without them, it uses the process group.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    MessageQueue.create_from_process_group = lambda *_, **__: None


@contextmanager
def _classes_kept_usable(model: nn.Module) -> Iterator[None]:
    """vLLM's Transformers backend replaces `__init__` and `__call__` on the very class that the trainer's model has."""
    constructors: dict[Any, Any] = {type(module): type(module).__init__ for module in model.modules()}
    yield
    for cls, constructor in constructors.items():
        if cls.__init__ is not constructor:
            cls.__init__ = constructor
            # With this flag, which vLLM's own instance overrides, the new `__call__` is the plain forward.
            cls.do_not_compile = True
