"""vLLM inside the worker's own process. Neighbouring ranks form a tensor-parallel engine and get the same rows."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.engine.loading import empty_model, load_model_config
from verl_lite.engine.memory import GIB
from verl_lite.progress import report_progress
from verl_lite.rollout.interface import AccountedWeights, Completion, Request, Weights
from verl_lite.rollout.pending import Pending, accept

DEFAULT_CPU_CACHE_GIB = 1


class VllmRollout:
    def __init__(
        self, source: PretrainedConfig, config: RolloutConfig, device: torch.device, dtype: torch.dtype, context: int
    ) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        defaults = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        os.environ.update(defaults | dict(os.environ))
        from vllm import LLM

        _use_no_named_shared_memory()
        model = empty_model(AutoModelForCausalLM, load_model_config(source), source.trust_remote_code)
        self._weight_names = [name for name, _ in model.named_parameters()]
        self._can_sleep = device.type == "cuda" and config.free_cache_engine
        self._repacks_head = device.type == "cpu" and getattr(model.config, "tie_word_embeddings", False)
        self._asleep = self._has_weights = False
        self._context, self._version = config.max_model_len or context, 0
        self._unfinished: dict[int, Pending] = {}
        self._waiting: list[Pending] = []
        self._submitted: dict[int, str] = {}  # From a request's id to vLLM's name for it.
        threads = torch.get_num_threads()
        arguments = _engine_arguments(source, config, device, self._context) | {"enable_sleep_mode": self._can_sleep}
        if device.type == "cuda":
            torch.cuda.empty_cache()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self._llm = LLM(**arguments | {"dtype": dtype} | config.engine_kwargs.vllm)
        torch.set_num_threads(threads)  # vLLM changes it on CPU.
        self._engine = self._llm.llm_engine
        self.sleep()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += accept(requests, self._unfinished, self._context)

    def step(self) -> list[Completion]:
        """`LLM.generate` would give no sign of life until the end, so we step its engine ourselves."""
        if not self._has_weights:
            raise RuntimeError("The rollout is asleep: load_weights wakes it")
        for pending in self._waiting:
            prompt = {"prompt_token_ids": pending.context.tolist()}
            name = self._engine.add_request(str(pending.request.id), prompt, _sampling_params(pending))
            self._submitted[pending.request.id] = name
        self._waiting, completions = [], []
        for result in self._engine.step() if self._submitted else ():
            if result.finished:
                (output,), pending = result.outputs, self._unfinished.pop(int(result.request_id))
                del self._submitted[pending.request.id]
                self._extend(pending, output.token_ids, output.logprobs)
                if output.finish_reason not in ("stop", "length"):
                    raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason!r}")
                completions.append(pending.completion(output.finish_reason))
        report_progress()
        return completions

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        aborted = dict.fromkeys(one for one in ids if one in self._unfinished)
        self._withdraw([one for one in aborted if one in self._submitted])
        self._waiting = [pending for pending in self._waiting if pending.request.id not in aborted]
        return [self._unfinished.pop(one).completion("abort") for one in aborted]

    def load_weights(self, weights: Weights, version: int) -> None:
        self._withdraw(list(self._submitted))
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator.
            self._llm.wake_up(tags=["weights"])
        stream = AccountedWeights(weights, self._weight_names)
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(stream)})
        stream.check_complete()
        if self._repacks_head:
            self._llm.apply_model(_repack_output_layer)
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
            self._asleep = False
        self._llm.reset_prefix_cache()
        self._has_weights, self._version = True, version

    def sleep(self) -> None:
        self._withdraw(list(self._submitted))
        self._has_weights = False
        if self._can_sleep and not self._asleep:
            self._llm.sleep(level=2)
            self._asleep = True

    def _withdraw(self, ids: list[int]) -> None:
        """Take these out of vLLM with the tokens that they have, and put them first in the queue."""
        if not ids:
            return
        names = [self._submitted.pop(one) for one in ids]
        for one, name in zip(ids, names, strict=True):
            self._extend(self._unfinished[one], *_drawn_so_far(self._engine, name))
        self._engine.abort_request(names, internal=True)
        self._waiting[:0] = [self._unfinished[one] for one in ids]

    def _extend(self, pending: Pending, tokens: Sequence[int], tops: Sequence[Any]) -> None:
        pending.extend(tokens, [top[token].logprob for token, top in zip(tokens, tops, strict=True)], self._version)


def _sampling_params(pending: Pending) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = pending.request.sampling
    return SamplingParams(
        max_tokens=pending.remaining,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=pending.request.seed ^ len(pending.tokens),  # A request that goes on must not repeat its first draws.
        stop_token_ids=list(sampling.stop_tokens),
        ignore_eos=not sampling.stop_tokens,
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _drawn_so_far(engine: Any, name: str) -> tuple[Sequence[int], Sequence[Any]]:
    """An in-process engine returns nothing for an aborted request, and streaming would cost Python for every token."""
    state = engine.output_processor.request_states[name]
    return state.detokenizer.output_token_ids, state.logprobs_processor.logprobs


def _use_no_named_shared_memory() -> None:
    """A killed worker cannot remove its segments from /dev/shm, and on CPU their names are the same in every run.

    vLLM has no setting for either kind. Without them, it uses the process group.
    """
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
    MessageQueue.create_from_process_group = lambda *_, **__: None


def _repack_output_layer(model: Any) -> None:
    """On CPU it multiplies by a packed copy of its weight, and a reload renews no copy of a tied weight."""
    if (head := getattr(model, "lm_head", None)) is not None:
        head.quant_method.process_weights_after_loading(head)


def _engine_arguments(
    source: PretrainedConfig, config: RolloutConfig, device: torch.device, context: int
) -> dict[str, Any]:
    cache_gib = config.kv_cache_gb or (DEFAULT_CPU_CACHE_GIB if device.type == "cpu" else None)
    return {
        "model": source.path,
        "trust_remote_code": source.trust_remote_code,
        "hf_overrides": source.override_config,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # Or the model's own sampling defaults would apply.
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_model_parallel_size,
        "disable_custom_all_reduce": True,  # It needs to see the other ranks' GPUs.
        # Processed log-probs have the temperature in them, but top-k and top-p too.
        "logprobs_mode": "raw_logprobs" if config.log_prob_temperature == 1 else "processed_logprobs",
        "max_model_len": context,
        "max_num_seqs": config.max_num_seqs,
        "max_num_batched_tokens": max(
            config.max_num_batched_tokens, config.max_num_seqs, 0 if config.enable_chunked_prefill else context
        ),
        "enable_chunked_prefill": config.enable_chunked_prefill,
        "enable_prefix_caching": config.enable_prefix_caching,
        "enforce_eager": config.enforce_eager or device.type == "cpu",
        "gpu_memory_utilization": config.gpu_memory_utilization,
        "kv_cache_memory_bytes": cache_gib and int(cache_gib * GIB),
        "seed": 0,
    }
