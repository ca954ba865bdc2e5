"""Runs a model's layers: compiled or plain, and with or without recomputation in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_lite.devices.compiler import compile_whole, mark_dynamic
from verl_lite.devices.fast_path import TOLERANCE, FastPath, largest_gap, relative_gap
from verl_lite.models.layers import layers_of, tower_layers_of

Isolation = Callable[[], AbstractContextManager[Any]]


@dataclass
class _Trial:
    with_gradients: bool
    isolated: Isolation
    has_seen_a_layer: bool = False


class LayerRunner:
    """Replaces each layer's `forward`, so that FSDP's hooks stay outside what is compiled.

    Layers of one kind share one graph. Nothing is compiled until `trial` has set and checked `compiled`.

    Recomputation (gradient checkpointing) is done here, because transformers' own works in training mode only, which
    would turn dropout on.
    """

    def __init__(self, model: nn.Module, recompute: bool = False) -> None:
        self.compiled = FastPath("", enabled=False, switch="")
        self.after_recomputing: Callable[[], None] = lambda: None
        self._recompute = recompute
        self._graph: Callable[..., Any] = _call_plain
        self._trial: _Trial | None = None
        for layer in [*layers_of(model), *tower_layers_of(model)]:
            layer.forward = partial(self._forward, layer)

    @contextmanager
    def trial(
        self, compiled: FastPath, with_gradients: bool = False, isolated: Isolation = nullcontext
    ) -> Iterator[None]:
        """In the block, each layer that runs is also compared with its compiled form, inside `isolated`."""
        self.compiled = compiled
        trial = _Trial(with_gradients, isolated)
        self._trial = trial
        with compiled.attempt():
            self._graph = compile_whole(_call_plain)
        try:
            yield
        finally:
            self._trial = None
            if not trial.has_seen_a_layer:  # A model need not say which of its modules are layers.
                compiled.enabled = False

    def _forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plan = kwargs.get("attention_plan")
        if self.compiled.enabled and getattr(plan, "dynamic_tensors", None):
            if self._trial:
                self._check_layer(self._trial, layer, args, kwargs)
            else:
                with self.compiled.attempt():  # If the compiled layer fails, the plain one below takes over.
                    return self._run(self._call_compiled, layer, *args, **kwargs)
        return self._run(_call_plain, layer, *args, **kwargs)

    def _run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (self._recompute and torch.is_grad_enabled()):
            return call(*args, **kwargs)
        return checkpoint(
            call,
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), self._recomputing()),
            **kwargs,
        )

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        try:
            yield
        finally:  # torch ends a recomputation early, by raising.
            self.after_recomputing()

    def _call_compiled(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mark_dynamic(_per_token_tensors(args, kwargs), dimension=1)
        mark_dynamic(kwargs["attention_plan"].dynamic_tensors, dimension=0)
        return self._graph(layer, *args, **kwargs)

    def _check_layer(self, trial: _Trial, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trial.has_seen_a_layer = True
        hidden, *other_args = args

        def results_of(call: Callable[..., Any]) -> list[list[Tensor]]:
            """Groups of tensors. Each group is compared by itself, so that small ones are not lost among large ones."""
            groups = [[_hidden_of(call(layer, hidden, *other_args, **kwargs))]]
            if not trial.with_gradients:
                return groups
            leaf = hidden.detach().requires_grad_()
            weights = [weight for weight in layer.parameters() if weight.requires_grad]
            with torch.enable_grad():
                output = _hidden_of(self._run(call, layer, leaf, *other_args, **kwargs))
            grad_output = torch.cos(hidden * 1000)  # Any noise serves, if both calls get the same.
            grad_hidden, *grad_weights = torch.autograd.grad(
                output, [leaf, *weights], grad_output, materialize_grads=True
            )
            groups += [[output], [grad_hidden]]
            if grad_weights:
                groups.append(grad_weights)
            return groups

        def measure_gap() -> float:
            pairs = zip(results_of(self._call_compiled), results_of(_call_plain), strict=True)
            return largest_gap([relative_gap(ours, expected) for ours, expected in pairs])

        with trial.isolated():
            self.compiled.check(measure_gap, TOLERANCE[hidden.dtype])


def _call_plain(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _per_token_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """A layer's inputs whose shape starts with [batch, tokens], as its hidden states' does. Some come in tuples."""
    batch_and_tokens = args[0].shape[:2]
    for argument in (*args, *kwargs.values()):
        items = argument if type(argument) is tuple else (argument,)
        for item in items:
            if isinstance(item, Tensor) and item.shape[:2] == batch_and_tokens:
                yield item


def _hidden_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
