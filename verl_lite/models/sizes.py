"""The sizes that decide a model's memory. They come from a model with no weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from verl_lite.attention.linear import linear_layers
from verl_lite.attention.traits import head_size, kv_heads
from verl_lite.models.layers import expert_stacks, layers_of

# Plain torch's gated delta rule keeps about this many tensors of the values' size, in fp32.
RECURRENCE_COPIES = 20


@dataclass(frozen=True)
class Unit:
    """The parameters that FSDP gathers together, and those of them that are trained."""

    parameters: int
    trained: int

    @classmethod
    def of(cls, weights: list[nn.Parameter]) -> "Unit":
        parameters = sum(weight.numel() for weight in weights)
        trained = sum(weight.numel() for weight in weights if weight.requires_grad)
        return cls(parameters, trained)


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer, of which the model has so many `layers`. Each token visits `choices` of them."""

    count: int
    choices: int
    layers: int
    weights: Unit

    @classmethod
    def of(cls, model: Any) -> "Experts | None":
        stacks = expert_stacks(model)
        if not stacks:
            return None
        choices = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
        return cls(stacks[0].num_experts, choices, len(stacks), Unit.of(list(stacks[0].parameters())))


@dataclass(frozen=True)
class ModelSizes:
    """`layer` is the largest one, and `root` all that lies outside the layers. The numbers count a token's values."""

    tensors: tuple[Unit, ...]
    layer: Unit
    root: Unit
    output_layer: Unit
    hidden: int
    normalised: int
    attention: int
    feed_forward: int
    recurrent: int
    experts: Experts | None

    @classmethod
    def of(cls, model: Any) -> "ModelSizes":
        config = model.config.get_text_config()
        layers = layers_of(model) or [nn.Identity()]
        largest = max(layers, key=lambda layer: Unit.of(list(layer.parameters())).parameters)
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        output_layer = model.get_output_embeddings() or nn.Identity()
        attention = 0
        if hasattr(config, "num_attention_heads"):
            attention = (config.num_attention_heads + kv_heads(config)) * head_size(config)
        return cls(
            tensors=tuple(Unit.of([weight]) for weight in model.parameters()),
            layer=Unit.of(list(largest.parameters())),
            root=Unit.of([weight for weight in model.parameters() if weight not in in_layers]),
            output_layer=Unit.of(list(output_layer.parameters())),
            hidden=config.hidden_size,
            normalised=_normalised_values(largest, config.hidden_size, attention),
            attention=attention,
            feed_forward=_feed_forward_values(config),
            recurrent=max((layer.value_dim for layer in linear_layers(model)), default=0),
            experts=Experts.of(model),
        )

    @property
    def largest_tensor(self) -> int:
        return max(tensor.parameters for tensor in self.tensors)

    def kept_bytes(self, width: int) -> int:
        """What one plain layer keeps of a token for the backward pass. A compiled layer keeps less."""
        in_the_recurrence = 4 * RECURRENCE_COPIES * self.recurrent
        return (8 + width) * self.normalised + (2 * self.attention + 4 * self.feed_forward) * width + in_the_recurrence


def _normalised_values(layer: nn.Module, hidden: int, attention: int) -> int:
    """A norm keeps its input in fp32. One with a smaller weight acts on each head, and they come in pairs."""
    norms = [module for module in layer.modules() if "Norm" in type(module).__name__]
    whole = [norm for norm in norms if all(weight.numel() == hidden for weight in norm.parameters())]
    return max(2, len(whole)) * hidden + (len(norms) - len(whole)) * attention // 2


def _feed_forward_values(config: Any) -> int:
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if isinstance(inner, list):
        inner = max(inner)
    if getattr(config, "activation_function", None) == "gelu_new":  # It is written out in elementary operations.
        inner = inner * 3 // 2
    experts = getattr(config, "num_experts_per_tok", None)
    if not experts:
        return inner
    expert = getattr(config, "moe_intermediate_size", inner)
    shared_experts = getattr(config, "n_shared_experts", 0) or 0
    shared = getattr(config, "shared_expert_intermediate_size", 0) or expert * shared_experts
    # Each expert that a token visits also gets a copy of it, and gives one back.
    return max(inner, experts * (expert + config.hidden_size // 2) + shared)
