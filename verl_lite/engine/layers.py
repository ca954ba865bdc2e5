"""Runs a model's layers: compiled or plain, and with or without recomputation in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from verl_lite.engine.compiler import compile_whole, mark_dynamic
from verl_lite.engine.fast_path import TOLERANCE, FastPath, relative_gap


def layers_of(model: Any) -> list[nn.Module]:
    """FSDP gives a layer a class of its own, which derives from the one that the model names."""
    kinds = set(model._no_split_modules or ())
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [layer for layers in lists for layer in layers if kinds & {cls.__name__ for cls in type(layer).__mro__}]


class LayerRunner:
    """It replaces each layer's `forward`, so FSDP's hooks stay outside what is compiled.

    Layers of one kind share one graph. Nothing is compiled until `compiled` is set and has been through `trial`.
    """

    def __init__(self, model: nn.Module, recompute: bool = False) -> None:
        """transformers' own recomputation works in training mode only, which would turn dropout on."""
        self.compiled = FastPath("", enabled=False, switch="")
        self._recompute = recompute
        self._graph: Callable[..., Any] = _call
        self._trial: Callable[[], AbstractContextManager[Any]] | None = None
        self._with_gradients = self._was_tried = False
        for layer in layers_of(model):
            layer.forward = partial(self._forward, layer)

    @contextmanager
    def trial(
        self,
        compiled: FastPath,
        with_gradients: bool = False,
        isolated: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Iterator[None]:
        """In the block, each layer that runs is also compared with its compiled form, inside `isolated`."""
        self.compiled, self._with_gradients, self._trial = compiled, with_gradients, isolated
        with compiled.attempt():
            self._graph = compile_whole(_call)
        try:
            yield
        finally:
            self._trial = None
            compiled.enabled &= self._was_tried  # A model need not say which of its modules are layers.

    def _forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.compiled.enabled and getattr(kwargs.get("attention_plan"), "dynamic_tensors", None):
            if self._trial:
                self._was_tried = True
                with self._trial():
                    self.compiled.check(partial(self._gap, layer, *args, **kwargs), TOLERANCE[args[0].dtype])
            else:
                with self.compiled.attempt():
                    return self._run(self._call_compiled, layer, *args, **kwargs)
        return self._run(_call, layer, *args, **kwargs)

    def _run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return call(*args, **kwargs)

    def _call_compiled(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = [one for value in (*args, *kwargs.values()) for one in (value if type(value) is tuple else [value])]
        mark_dynamic((one for one in given if isinstance(one, Tensor) and one.shape[:2] == args[0].shape[:2]), 1)
        mark_dynamic(kwargs["attention_plan"].dynamic_tensors, 0)
        return self._graph(layer, *args, **kwargs)

    def _gap(self, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> float:
        def results(call: Callable[..., Any]) -> list[list[Tensor]]:
            groups = [[_hidden_of(call(layer, hidden, *args, **kwargs))]]
            if self._with_gradients:
                inputs = [hidden.detach().requires_grad_(), *(w for w in layer.parameters() if w.requires_grad)]
                with torch.enable_grad():
                    output = _hidden_of(self._run(call, layer, inputs[0], *args, **kwargs))
                gradients = torch.autograd.grad(output, inputs, torch.cos(hidden * 1000), materialize_grads=True)
                groups += [[output], list(gradients[:1]), list(gradients[1:])]
            return [group for group in groups if group]

        return torch.tensor(list(map(relative_gap, results(self._call_compiled), results(_call)))).max().item()


def _call(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _hidden_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
