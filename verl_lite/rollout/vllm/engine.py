"""vLLM inside the worker's own process. Neighbouring ranks form a tensor-parallel engine and get the same rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from verl_lite.config.roles import PretrainedConfig, RolloutConfig
from verl_lite.data.processor import Processor
from verl_lite.devices import memory
from verl_lite.engine.experts import routers_of
from verl_lite.models.census import Census, take_census
from verl_lite.models.layers import layers_of
from verl_lite.models.loading import empty_policy, load_model_config
from verl_lite.models.multimodal import is_multimodal
from verl_lite.models.weights import Weights, state_of, under_checkpoint_names
from verl_lite.rollout.interface import AccountedWeights, Completion, Request
from verl_lite.rollout.pending import Pending, accept
from verl_lite.rollout.truncation import Likeliest
from verl_lite.rollout.vllm import setup
from verl_lite.rollout.vllm.pictures import PictureInputs, picture_arguments
from verl_lite.rollout.vllm.weights import reload_weights
from verl_lite.utils.progress import report_progress


class VllmRollout:
    """A `RolloutEngine` that starts asleep, with dummy weights."""

    def __init__(
        self,
        source: PretrainedConfig,
        config: RolloutConfig,
        device: torch.device,
        dtype: torch.dtype,
        context: int,
        processor: Processor | None = None,
        records_routes: bool = False,
    ) -> None:
        with torch.device("meta"):
            self._model = empty_policy(source, with_towers=bool(processor))
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._repacks_head = self._on_cpu and getattr(self._model.config, "tie_word_embeddings", False)
        self._asleep = False
        self._has_weights = False
        self._context = config.max_model_len or context
        self._version = 0
        self._unfinished: dict[int, Pending] = {}
        self._waiting: list[Pending] = []
        self._submitted: dict[int, str] = {}  # From a request's id to vLLM's name for it.

        arguments = setup.engine_arguments(source, config, device, dtype, self._context)
        if processor:
            arguments |= picture_arguments(processor, device) | config.engine_kwargs.vllm
        elif is_multimodal(self._model.config):
            arguments["language_model_only"] = True
        if config.kept_width:
            arguments["max_logprobs"] = max(config.kept_width, arguments.get("max_logprobs", 0))
        self._routed_layers = [index for index, layer in enumerate(layers_of(self._model)) if routers_of(layer)]
        if records_routes and self._routed_layers:
            arguments |= setup.route_arguments(config)
        self._can_sleep = arguments["enable_sleep_mode"]
        if device.type == "cuda":
            torch.cuda.empty_cache()
        own_config = setup.config_folder(source, load_model_config(source), self._context)
        with own_config as folder, memory.fixed_segments(device):
            self._llm = setup.build_llm({"hf_config_path": folder} | arguments, self._model)
        self._temperature = config.log_prob_temperature
        (self._scale,) = self._llm.apply_model(setup.LogitScale)
        self._engine = self._llm.llm_engine
        self._pictures = PictureInputs(self._engine.renderer, processor) if processor else None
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
        self._choose_temperature()
        for pending in self._waiting:
            self._submit(pending)
        self._waiting = []

        completions = []
        if self._submitted:
            for result in self._engine.step():
                if result.finished:
                    completions.append(self._finish(result))
        report_progress()
        return completions

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        for request_id, name in self._submitted.items():
            tokens, _ = setup.drawn_so_far(self._engine, name)
            yield request_id, self._unfinished[request_id].since(starts.get(request_id, 0), tokens)

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        aborted = {request_id: self._unfinished[request_id] for request_id in ids if request_id in self._unfinished}
        self._withdraw([request_id for request_id in aborted if request_id in self._submitted])
        self._waiting = [pending for pending in self._waiting if pending.request.id not in aborted]
        for request_id in aborted:
            del self._unfinished[request_id]
        return [pending.completion("abort") for pending in aborted.values()]

    def load_weights(self, weights: Weights, version: int) -> None:
        self._withdraw(list(self._submitted))
        if self._asleep:
            self._wake_up("weights")
        stream = AccountedWeights(weights, state_of(self._model))
        if self._on_cpu:
            self._llm.apply_model(setup.forget_expert_kernels)
        reload_weights(self._llm, under_checkpoint_names(self._model, stream), self._model.config.model_type)
        stream.check_complete()
        if self._repacks_head:
            self._llm.apply_model(setup.repack_output_layer)
        if self._asleep:
            self._wake_up("kv_cache")
            self._asleep = False
            memory.leave_out(0)
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache, so it would reuse what the old weights computed")
        if self._pictures:
            self._engine.reset_encoder_cache()  # It holds what the old tower computed.
        self._has_weights = True
        self._version = version

    def census(self) -> Census:
        return self._llm.apply_model(lambda model: take_census(model.named_parameters()))[0]

    def sleep(self) -> None:
        self._withdraw(list(self._submitted))
        self._has_weights = False
        if self._can_sleep and not self._asleep:
            self._llm.sleep(level=2)
            self._asleep = True
            memory.leave_out(setup.pool_bytes())

    def _submit(self, pending: Pending) -> None:
        request_id = pending.request.id
        context = pending.context
        prompt = {"prompt_token_ids": context.tokens.tolist()}
        if self._pictures and context.media:
            prompt = self._pictures.of(context)
        vocab_size = self._model.config.get_text_config().vocab_size
        parameters = _sampling_params(pending, self._scale.temperature, vocab_size)
        self._submitted[request_id] = self._engine.add_request(str(request_id), prompt, parameters)

    def _finish(self, result: Any) -> Completion:
        if not self._scale.was_applied:
            raise RuntimeError("This vLLM computes logits in another place, so it would ignore the temperature")
        (output,) = result.outputs
        request_id = int(result.request_id)
        pending = self._unfinished.pop(request_id)
        del self._submitted[request_id]
        self._extend(pending, output.token_ids, output.logprobs, output.routed_experts)
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {output.finish_reason!r}")
        return pending.completion(output.finish_reason)

    def _choose_temperature(self) -> None:
        """All rows share one logit scale, and only the rows at its temperature get exact log-probs.

        Training's temperature comes first. Another one gets the scale only while nothing else is running.
        """
        waiting = [pending.request.sampling.temperature or 1 for pending in self._waiting]
        if self._temperature in waiting:
            wanted = self._temperature
        elif waiting and not self._submitted:
            wanted = waiting[0]
        else:
            return
        if wanted != self._scale.temperature:
            self._withdraw(list(self._submitted))
            self._scale.temperature = wanted

    def _wake_up(self, part: str) -> None:
        torch.cuda.empty_cache()  # vLLM maps its memory outside torch's allocator.
        with memory.fixed_segments(self._device):
            self._llm.wake_up(tags=[part])

    def _withdraw(self, ids: list[int]) -> None:
        """Take these requests out of vLLM with the tokens that they have, and put them first in the queue."""
        if not ids:
            return
        withdrawn = [self._unfinished[request_id] for request_id in ids]
        names = [self._submitted.pop(request_id) for request_id in ids]
        for pending, name in zip(withdrawn, names, strict=True):
            tokens, top_log_probs = setup.drawn_so_far(self._engine, name)
            self._extend(pending, tokens, top_log_probs, setup.routes_so_far(self._engine, name))
        self._engine.abort_request(names, internal=True)
        self._waiting = withdrawn + self._waiting

    def _extend(self, pending: Pending, tokens: Sequence[int], top_log_probs: Any, routes: np.ndarray | None) -> None:
        sampling = pending.request.sampling
        if sampling.kept_width and tokens:
            # For each position, vLLM lists the token that it drew and then the likeliest ones.
            ids = np.reshape(top_log_probs.token_ids, (len(tokens), -1))
            log_probs = np.reshape(top_log_probs.logprobs, ids.shape)
            pending.extend(tokens, log_probs[:, 0], self._version, Likeliest(ids[:, 1:], log_probs[:, 1:]))
        else:
            drawn = [top[token].logprob for token, top in zip(tokens, top_log_probs, strict=True)]
            pending.extend(tokens, drawn, self._version)
        if sampling.wants_routes and routes is not None:
            # vLLM may count the dense layers too.
            pending.routes = routes if routes.shape[1] == len(self._routed_layers) else routes[:, self._routed_layers]


def _sampling_params(pending: Pending, scale: float, vocab_size: int) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = pending.request.sampling
    parameters = SamplingParams(
        max_tokens=pending.remaining,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=pending.request.seed ^ len(pending.tokens),  # A request that goes on must not repeat its first draws.
        stop_token_ids=list(sampling.stop_tokens),
        ignore_eos=not sampling.stop_tokens,
        min_p=sampling.min_p,
        flat_logprobs=bool(sampling.kept_width),
        logprobs=min(sampling.kept_width, vocab_size),
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    parameters.temperature /= scale  # The constructor would refuse what is left if it were over 2.
    return parameters
