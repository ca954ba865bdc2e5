"""Merges `override_config` into a model's config, and refuses a value that would not reach the model."""

import inspect
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

# A config derives these where its file leaves them out, and then saves them. They must follow an override.
DERIVED = ("head_dim", "layer_types", "mlp_layer_types", "no_rope_layers")
# transformers 4 had these beside the other keys. Now they are inside `rope_parameters`.
OLD_ROPE_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor")
SCALING_KEYS = {
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "truncate",
    "mscale",
    "mscale_all_dim",
    "short_factor",
    "long_factor",
    "low_freq_factor",
    "high_freq_factor",
}
ROPE_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor", *SCALING_KEYS}
DROPOUT = re.compile("dropout|pdrop")


def with_overrides(config: Any, overrides: dict[str, Any]) -> Any:
    """A config that is built anew, so that what derives from an overridden value follows it."""
    return type(config).from_dict(_merged(config, overrides))


def _merged(config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    values = _without_derived(config)
    own, by_part = _by_place(config, overrides)
    for name, value in own.items():
        if name == "rope_parameters":
            values[name] = _without_replaced_scaling(values.get(name), value)
        values[name] = _deep_merge(values.get(name), value)
    for name, value in by_part.items():
        values[name] = _merged(getattr(config, name), value)
    return values


def _by_place(config: Any, overrides: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The config's own values under their stored names, and those of each sub-config.

    A multimodal checkpoint's language model takes the keys that it has, also where they are not nested under it.
    """
    own: dict[str, Any] = {}
    by_part = {name: dict(overrides[name]) for name in config.sub_configs if isinstance(overrides.get(name), dict)}
    text = _name_of_text_config(config)
    for name, value in overrides.items():
        if name in by_part:
            continue
        is_here = name in vars(config)
        if text and (not is_here or name in vars(getattr(config, text))):
            by_part.setdefault(text, {}).setdefault(name, value)
        if is_here or not text:
            own[config.attribute_map.get(name, name)] = value
    if "rope_parameters" in vars(config) and config.rope_parameters:
        own = _with_present_rope_keys(config.rope_parameters, own)
    return own, by_part


def _name_of_text_config(config: Any) -> str | None:
    for name in config.sub_configs:
        if getattr(config, name) is config.get_text_config():
            return name
    return None


def _with_present_rope_keys(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Where kinds of layers have a RoPE each, the old keys mean that of full attention, as they do in old files."""
    rope = dict(own.get("rope_parameters") or {})
    rope |= {name: own[name] for name in OLD_ROPE_KEYS[1:] if name in own}
    if "rope_scaling" in own:
        rope |= own["rope_scaling"] or {"rope_type": "default"}
    if not rope:
        return own
    flat = {name: rope.pop(name) for name in rope.keys() - stored.keys()} if "full_attention" in stored else {}
    if flat:
        rope["full_attention"] = flat | rope.get("full_attention", {})
    per_layer_kind = [value for value in rope.values() if isinstance(value, dict)]
    for part in [rope, *per_layer_kind]:
        if "type" in part:
            part["rope_type"] = part["type"]
    others = {name: value for name, value in own.items() if name not in OLD_ROPE_KEYS}
    return others | {"rope_parameters": rope}


def _without_replaced_scaling(stored: Any, given: Any) -> Any:
    """The values of one type of scaling mean nothing to another, and an export must not name both types."""
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        return stored
    if given.get("rope_type", stored.get("rope_type")) == stored.get("rope_type"):
        return {name: _without_replaced_scaling(value, given.get(name)) for name, value in stored.items()}
    return {name: value for name, value in stored.items() if name not in {"type", *SCALING_KEYS}}


def _without_derived(config: Any) -> dict[str, Any]:
    values = config.to_dict()
    for name in DERIVED:
        others = {key: value for key, value in values.items() if key != name}
        try:
            if name in values and getattr(type(config).from_dict(others), name, None) == values[name]:
                values = others
        except Exception:  # Each config class refuses a missing value in its own way.
            continue
    return values


def _deep_merge(stored: Any, value: Any) -> Any:
    """A table such as `id2label`, whose keys are no names, is replaced whole."""
    if not (isinstance(stored, dict) and isinstance(value, dict) and all(isinstance(key, str) for key in stored)):
        return value
    return stored | {name: _deep_merge(stored.get(name), child) for name, child in value.items()}


def ignored_overrides(stored: Any, overrides: dict[str, Any], model: Any, prefix: str = "") -> Iterator[str]:
    """One line for each value that does not reach `model`. `stored` is the config without the overrides."""
    yield from _ignored(stored, model.config, overrides, _code_of(model), prefix)


def _ignored(stored: Any, built: Any, overrides: dict[str, Any], code: str, prefix: str) -> Iterator[str]:
    own, by_part = _by_place(stored, overrides)
    for name, values in by_part.items():
        nesting = f"{prefix}{name}." if name in overrides else prefix
        yield from _ignored(getattr(stored, name), getattr(built, name), values, code, nesting)
    known = list(stored.to_dict())
    for name, value in own.items():
        if DROPOUT.search(name):
            if value:
                yield f"{prefix}{name}={value}: dropout is always off, or log-probs would differ between passes."
        elif name not in known and not hasattr(stored, name) and not re.search(rf'config(\.|, "){name}\b', code):
            yield f"{prefix}{name}: a {stored.model_type} model has no such value.{_nearest(name, known)}"
        elif name == "rope_parameters":
            yield from _unknown_rope_keys(stored.rope_parameters or {}, value or {}, prefix)
            if (value or {}).get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in code:
                yield f"{prefix}partial_rotary_factor: a {stored.model_type} model rotates its whole heads."
        elif name == "use_sliding_window" and value and not _has_a_window(built):
            yield f"{prefix}{name}: no layer would have a window. Also set sliding_window and max_window_layers."
        elif not isinstance(value, dict) and _plain(getattr(built, name, None)) != _plain(value):
            yield f"{prefix}{name}={value}: the model's config class makes it {getattr(built, name, None)}."


def _has_a_window(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None)
    return bool(getattr(config, "sliding_window", None)) and (not kinds or "sliding_attention" in kinds)


def _unknown_rope_keys(stored: dict[str, Any], given: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in given.items():
        if isinstance(stored.get(name), dict) and isinstance(value, dict):
            yield from _unknown_rope_keys(stored[name], value, prefix)
        elif name not in {"type", *ROPE_KEYS, *stored}:
            yield f"{prefix}rope_scaling.{name}: RoPE has no such value.{_nearest(name, [*ROPE_KEYS, *stored])}"
    if given.keys() & SCALING_KEYS and (stored | given).get("rope_type") == "default":
        yield f"{prefix}rope_scaling: its values scale nothing without a type, such as rope_scaling.type=yarn."


def _code_of(model: Any) -> str:
    """A model may read an optional value that its config does not list."""
    modules = {inspect.getmodule(type(module)) for module in model.modules()}
    sources = [inspect.getsource(module) for module in modules if module and not module.__name__.startswith("torch.")]
    return "".join(sources)


def _plain(value: Any) -> Any:
    """The value as an override would state it."""
    if isinstance(value, tuple):
        return list(value)
    if "torch" in str(type(value)):
        return str(value).removeprefix("torch.")
    return value


def _nearest(name: str, known: list[str]) -> str:
    near = get_close_matches(name, known, n=1)
    return f" Did you mean {near[0]}?" if near else ""
