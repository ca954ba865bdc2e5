"""vLLM inside the worker's own process. Neighbouring ranks form a tensor-parallel engine and get the same rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.engine import memory
from verl_lite.engine.loading import empty_language_model, quantization_of
from verl_lite.engine.multimodal import is_multimodal
from verl_lite.engine.weights import Weights, state_of, under_checkpoint_names
from verl_lite.progress import report_progress
from verl_lite.rollout import vllm_setup
from verl_lite.rollout.interface import AccountedWeights, Completion, Request
from verl_lite.rollout.pending import Pending, accept


class VllmRollout:
    def __init__(
        self, source: PretrainedConfig, config: RolloutConfig, device: torch.device, dtype: torch.dtype, context: int
    ) -> None:
        with torch.device("meta"):
            self._model = empty_language_model(source)
        self._on_cpu = device.type == "cpu"
        self._repacks_head = self._on_cpu and getattr(self._model.config, "tie_word_embeddings", False)
        self._asleep = self._has_weights = False
        self._context, self._version = config.max_model_len or context, 0
        self._unfinished: dict[int, Pending] = {}
        self._waiting: list[Pending] = []
        self._submitted: dict[int, str] = {}  # From a request's id to vLLM's name for it.
        arguments = vllm_setup.engine_arguments(source, config, device, dtype, self._context)
        if is_multimodal(self._model.config):
            arguments["language_model_only"] = True
        if quantization_of(source):  # It gets the trainer's dequantized weights.
            arguments["hf_overrides"] = {"quantization_config": None} | arguments["hf_overrides"]
        self._can_sleep = arguments["enable_sleep_mode"]
        if device.type == "cuda":
            torch.cuda.empty_cache()
        self._llm = vllm_setup.build_llm(arguments, self._model)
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

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        for id, name in self._submitted.items():
            yield id, self._unfinished[id].since(starts.get(id, 0), vllm_setup.drawn_so_far(self._engine, name)[0])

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
        stream = AccountedWeights(weights, state_of(self._model))
        if self._on_cpu:
            self._llm.apply_model(vllm_setup.forget_expert_kernels)
        with vllm_setup.every_weight_loaded():
            renamed = under_checkpoint_names(self._model, stream)
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": renamed})
        stream.check_complete()
        if self._repacks_head:
            self._llm.apply_model(vllm_setup.repack_output_layer)
        if self._asleep:
            torch.cuda.empty_cache()
            self._llm.wake_up(tags=["kv_cache"])
            self._asleep = False
            memory.leave_out(0)
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache, so it would reuse what the old weights computed")
        self._has_weights, self._version = True, version

    def sleep(self) -> None:
        self._withdraw(list(self._submitted))
        self._has_weights = False
        if self._can_sleep and not self._asleep:
            self._llm.sleep(level=2)
            self._asleep = True
            memory.leave_out(vllm_setup.pool_bytes())

    def _withdraw(self, ids: list[int]) -> None:
        """Take these out of vLLM with the tokens that they have, and put them first in the queue."""
        if not ids:
            return
        names = [self._submitted.pop(one) for one in ids]
        for one, name in zip(ids, names, strict=True):
            self._extend(self._unfinished[one], *vllm_setup.drawn_so_far(self._engine, name))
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
