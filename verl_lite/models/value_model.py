"""A critic's model: any causal language model's backbone, under a linear `score` layer."""

from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM

from verl_lite.models.multimodal import class_for
from verl_lite.models.weight_files import stored_tensor

SCORE = "score.weight"
BIAS = "score.bias"


class WithValueHead:
    """Stands in for an auto class. A checkpoint's own `score`, as a reward model has, is loaded if it fits."""

    @staticmethod
    def from_config(config: Any, **options: Any) -> Any:
        model = class_for(AutoModelForCausalLM, config).from_config(config, **options)
        return _replace_output_layer(model)

    @staticmethod
    def from_pretrained(path: str, config: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        model, report = class_for(AutoModelForCausalLM, config).from_pretrained(path, config=config, **options)
        _replace_output_layer(model)
        kept = set(model.state_dict())
        report["missing_keys"] = {name for name in report["missing_keys"] if name in kept}
        stored = stored_tensor(path, SCORE)
        if stored is not None and stored.shape == model.score.weight.shape:
            model.score.weight.data = stored
            bias = stored_tensor(path, BIAS)
            model.score_bias = 0.0 if bias is None else bias.item()
        else:
            nn.init.normal_(model.score.weight, std=getattr(config.get_text_config(), "initializer_range", 0.02))
            report["missing_keys"].add(SCORE)
        report["unexpected_keys"] = set(report["unexpected_keys"]) - {SCORE, BIAS}
        return model, report


def _replace_output_layer(model: Any) -> Any:
    """All that lies outside the backbone only serves the logits."""
    width = model.get_output_embeddings().weight.shape[1]
    embeddings = model.get_input_embeddings()
    for name, child in list(model.named_children()):
        if embeddings not in child.modules():
            setattr(model, name, None)
    model.get_output_embeddings = lambda: None
    model.tie_weights = lambda *_, **__: None
    model.score = nn.Linear(width, 1, bias=False, dtype=embeddings.weight.dtype)
    model.score_bias = 0.0  # A critic that verl trained has one. It is kept, and not trained.
    return model
