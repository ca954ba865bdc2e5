"""Builds vLLM's engine inside a trainer's process. All that we use of vLLM's private names is here."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.engine.memory import GIB

DEFAULT_CPU_CACHE_GIB = 1
# The user's own values win.
DEFAULT_ENV = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Like the custom all-reduce, these need to see the other ranks' GPUs, and each rank sees only its own.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}


def build_llm(arguments: dict[str, Any], model: nn.Module) -> Any:
    """`model` is of the same classes as the trainer's."""
    os.environ.update(DEFAULT_ENV | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from vllm import LLM

    _use_no_named_shared_memory()
    threads = torch.get_num_threads()
    with warnings.catch_warnings(action="ignore", category=FutureWarning), _classes_kept_usable(model):
        llm = LLM(**arguments)
    torch.set_num_threads(threads)  # vLLM changes it on CPU.
    return llm


def engine_arguments(
    source: PretrainedConfig, config: RolloutConfig, device: torch.device, dtype: torch.dtype, context: int
) -> dict[str, Any]:
    cache_gib = config.kv_cache_gb or (DEFAULT_CPU_CACHE_GIB if device.type == "cpu" else None)
    arguments = {
        "model": source.path,
        "dtype": dtype,
        "trust_remote_code": source.trust_remote_code,
        "hf_overrides": source.override_config,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # Or the model's own sampling defaults would apply.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "disable_custom_all_reduce": True,
        # Processed log-probs have the temperature in them, but top-k and top-p too.
        "logprobs_mode": "raw_logprobs" if config.log_prob_temperature == 1 else "processed_logprobs",
        "max_model_len": context,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": max(
            config.max_num_batched_tokens, config.max_num_seqs, 0 if config.enable_chunked_prefill else context
        ),
        "enable_chunked_prefill": config.enable_chunked_prefill,
        "enable_prefix_caching": config.enable_prefix_caching,
        "enable_sleep_mode": device.type == "cuda" and config.free_cache_engine,
        "enforce_eager": config.enforce_eager or device.type == "cpu",
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "kv_cache_memory_bytes": cache_gib and int(cache_gib * GIB),
        "seed": 0,
    } | config.engine_kwargs.vllm
    compilation = arguments.get("compilation_config") or {}
    compilation = {"mode": compilation} if isinstance(compilation, int) else compilation
    if isinstance(compilation, dict):
        passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
        arguments["compilation_config"] = compilation | {"pass_config": passes}
    return arguments


@contextmanager
def every_weight_loaded() -> Iterator[None]:
    """A reload only warns of a weight that it did not get, and that weight then keeps its dummy or stale values."""
    missed: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if "were not loaded" in record.getMessage():
            missed.append(record.getMessage())
        return record.levelno >= shown

    logger = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    level, shown = logger.level, logger.getEffectiveLevel()
    logger.setLevel(min(shown, logging.WARNING))
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeFilter(note)
    if missed:
        raise RuntimeError(
            f"vLLM would generate with other weights than the trainer's. {missed[0][:600]}\n"
            "Set actor_rollout_ref.rollout.name=hf for this model."
        )


def repack_output_layer(model: Any) -> None:
    """On CPU it multiplies by a packed copy of its weight, and a reload renews no copy of a tied weight."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":  # A multimodal model has it inside its language model.
            module.quant_method.process_weights_after_loading(module)


def forget_expert_kernels(model: Any) -> None:
    """On CPU a reload packs the experts' weights only where it has to build their kernel, which reads them packed."""
    for module in model.modules():
        if getattr(getattr(module, "quant_method", None), "moe_kernel", None) is not None:
            module.quant_method.moe_kernel = None


def drawn_so_far(engine: Any, name: str) -> tuple[Sequence[int], Sequence[Any]]:
    """An in-process engine returns nothing for an aborted request, and streaming would cost Python for every token."""
    state = engine.output_processor.request_states[name]
    return state.detokenizer.output_token_ids, state.logprobs_processor.logprobs


def pool_bytes() -> int:
    """What sleeping gives back to the device. torch goes on counting it as allocated."""
    from vllm.device_allocator.cumem import CuMemAllocator

    return int(CuMemAllocator.get_instance().get_current_usage())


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
            # With this flag, which vLLM's own instance overrides, the new `__call__` is the plain forward.
            cls.__init__, cls.do_not_compile = constructor, True
