"""Loads the trainer's weights into vLLM's model in place, and refuses a load that leaves any behind."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from verl_lite.models.weights import Weights

RELOAD_LOGGERS = "vllm.model_executor.model_loader.reload"
# vLLM computes these from other weights after each load.
DERIVED = ("W_UV", "W_UK_T", "W_UK_T_dcp_qrep")
# gpt-oss's loader copies whole stacks into tensors that a reload has taken away. It takes single experts rightly.
STACKED_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)(_bias)?")


def reload_weights(llm: Any, weights: Weights, model_type: str) -> None:
    """`weights` have the checkpoint's names."""
    sinks: list[Tensor] = []
    if model_type == "gpt_oss":
        weights = _for_gpt_oss(weights, sinks)
    with _warnings_of("inplace") as weight_warnings, _warnings_of("layerwise") as layer_warnings:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
    (model,) = llm.apply_model(lambda model: model)
    if sinks:
        _set_sinks(model, sinks)
    # A reload only warns of a weight that it did not get, and that weight then keeps its dummy or stale values.
    missed = _missed_weights(weight_warnings) + _missed_layers(layer_warnings, model)
    if missed:
        raise RuntimeError(
            f"vLLM would generate with other weights than the trainer's. These were not loaded: {missed[:8]}\n"
            "Set actor_rollout_ref.rollout.name=hf for this model."
        )


def _missed_weights(warnings: list[Any]) -> list[str]:
    names = []
    for record in warnings:
        if "were not loaded" in record.msg:
            names.extend(record.args[0])
    return [name for name in names if not name.endswith(DERIVED)]


def _missed_layers(warnings: list[Any], model: Any) -> list[str]:
    classes = {record.args[0] for record in warnings if "Failed to load weights" in record.msg}
    return sorted(classes & _classes_that_need_loading(model))


def _for_gpt_oss(weights: Weights, sinks: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Split each stack into single experts, and append a copy of each layer's attention sinks to `sinks`."""
    for name, tensor in weights:
        stack = STACKED_EXPERTS.fullmatch(name)
        if stack:
            prefix, projection, bias_suffix = stack.groups()
            matrix = "w13" if projection == "gate_up_proj" else "w2"
            suffix = bias_suffix or "_weight"
            for number, expert in enumerate(tensor):
                yield f"{prefix}.{number}.{matrix}{suffix}", expert
            continue
        if name.endswith(".sinks"):
            sinks.append(tensor.clone())
        yield name, tensor


def _set_sinks(model: Any, sinks: list[Tensor]) -> None:
    """The loader loses the sinks as it loses the stacks. Each rank has its own heads' share."""
    from vllm.distributed import get_tensor_model_parallel_rank

    own = [weight for name, weight in model.named_parameters() if name.endswith(".sinks")]
    for weight, whole in zip(own, sinks, strict=True):
        shares = whole.split(len(weight))
        weight.data.copy_(shares[get_tensor_model_parallel_rank()])


def _classes_that_need_loading(model: Any) -> set[str]:
    """vLLM also warns of a module that has only computed buffers, or only a weight that it shares with another."""
    classes = set()
    for name, _ in model.named_parameters():
        if not name.endswith((*DERIVED, ".sinks")):
            owner = model.get_submodule(name.rpartition(".")[0])
            classes.add(type(owner).__name__)
    # A rank's part of the vocabulary may be padding alone.
    return classes - {"VocabParallelEmbedding", "ParallelLMHead"}


@contextmanager
def _warnings_of(module: str) -> Iterator[list[Any]]:
    """Collect a logger's warnings, even where its level hides them. The user sees no more than before."""
    records: list[logging.LogRecord] = []
    logger = logging.getLogger(f"{RELOAD_LOGGERS}.{module}")
    level = logger.level
    shown = logger.getEffectiveLevel()

    def note(record: logging.LogRecord) -> bool:
        records.append(record)
        return record.levelno >= shown

    logger.setLevel(min(shown, logging.WARNING))
    logger.addFilter(note)
    try:
        yield records
    finally:
        logger.setLevel(level)
        logger.removeFilter(note)
