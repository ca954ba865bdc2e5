"""Models that transformers lists as causal language models, but that do not predict a token from those before it."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

_DRAFTS = "it only drafts tokens from another model's hidden states"
_MUSIC = "it generates audio codes, not text"
NOT_CAUSAL = {
    "cpmant": "its forward pass lets a token see later ones",
    "prophetnet": "its results for a token depend on the length of the sequence after it",
    "reformer": "it can only be trained with dropout on, and on lengths that its chunks divide",
    "xlnet": "it sees the whole sequence unless it is given a permutation mask",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
}


def why_not_causal(config: Any) -> str | None:
    if config.model_type in NOT_CAUSAL:
        return f"{NOT_CAUSAL[config.model_type]}. Choose a causal language model."
    switch = "causal" if config.model_type == "xlm" else "is_decoder"
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if is_encoder and not getattr(config, switch, True):
        return f"it is an encoder, whose tokens see later ones ({switch} is false). Choose a causal language model."
    return None
