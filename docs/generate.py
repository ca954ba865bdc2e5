"""Writes config.md and from-verl.md from the code's own tables: `python docs/generate.py`."""

# ruff: noqa: E501 (a Markdown table row cannot be wrapped)

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from verl_lite.config import verl_keys
from verl_lite.config.keys import FIELDS, followed_key
from verl_lite.config.verl_keys import Unsupported
from verl_lite.config.verl_names import expand
from verl_lite.config.violations import as_text

GENERATED = "<!-- Written by docs/generate.py. Change the code or that file, then run it. -->"

CONFIG_PAGE = """\
# Configuration

A config is a preset or a YAML file, then overrides in Hydra's syntax. `verl-lite check --config-only` takes the same
arguments as training and reports every problem at once. [Batch sizes](batch-sizes.md) has the rules between keys, and
[Coming from verl](from-verl.md) has the other names that are accepted.

## Overrides

| Write | Effect |
|---|---|
| `trainer.seed=3` | Sets a key. A `+` or `++` in front changes nothing. The last one wins. |
| `trainer.logger=[console,wandb]` | A list. |
| `'actor_rollout_ref.actor.optim={lr: 1e-5, clip_grad: 0.5}'` | Several keys of a section; the rest keep their values. |
| `'~trainer.seed'` | Resets a key, or a whole section, to its default. |
| `'critic.optim.lr=${actor_rollout_ref.actor.optim.lr}'` | Another key's value. |
| `'data.train_files=${oc.env:DATA}/train.parquet'` | An environment variable. `${now:%H-%M}` is the time, and `${configs_dir:}` the presets' folder. |

An unknown key is an error that suggests the nearest one. [Sweeps](sweeps.md) (`a=1,2`) need `--multirun`.

## Files

```yaml
# runs/mine.yaml: python -m verl_lite.main_ppo --config-path runs --config-name mine
defaults: [ppo_trainer, _self_]   # optional; any preset, or another file in this folder
algorithm:
  adv_estimator: grpo
actor_rollout_ref:
  rollout: {n: 8}
```

`--config-path` is relative to the working directory, and `--config-name` may itself be a path. A run's `config.yaml`
can be launched again; it holds a value for every key, so in it no key follows another.

## Keys

A key that *follows* another takes that key's value unless you set it.
"""

VERL_PAGE = """\
# Coming from verl

Change `verl.trainer.main_ppo` to `verl_lite.main_ppo`; [supervised fine-tuning](sft.md#keys) has a page of its own. Key names from verl 0.1 to 0.9.1 are accepted in overrides
(with or without `+`), in config files and inside `${...}`. Each key is one of:

| Kind | What happens |
|---|---|
| Honoured | It is in the [config reference](config.md). |
| [Renamed](#renamed) | It sets the current key. Two names for one setting with different values are refused. |
| [Without effect](#without-effect-on-results) | One notice lists these keys, and the run goes on. |
| [Unsupported](#unsupported) | Exit code 2, naming the feature, unless the value leaves the feature off. |

## What differs

- Defaults are verl 0.9.1's, also for an older script. Up to verl 0.3, `entropy_coeff` was 0.001 and KL went into the
  reward: for that, add `actor_rollout_ref.actor.entropy_coeff=0.001 algorithm.use_kl_in_reward=true`.
- `trainer.device`, `trainer.n_gpus_per_node` and `rollout.name` default to what the machine has, the tensor-parallel
  size to 1, the logger to the console, and the critic's model to the actor's.
- In [asynchronous training](async.md), stale samples are corrected for by default, and slow groups are waited for.
- No micro-batch size is needed, and the [rule for a global one](batch-sizes.md#rules) is slightly stricter.
- Trained weights stay in fp32 even with `model_dtype=bf16`, so such a launch needs more memory than in verl.
- `data.truncation`, `actor.grad_clip` and the old `custom_reward_function.*` and `reward_model.*` keys take effect.

Below, an entry covers the key and everything under it, the longest match wins, and `{a,b}` expands as in a shell.
"""

GROUPS = {"ROLE": verl_keys.ROLES, "MODEL": verl_keys.MODELS, "FSDP": verl_keys.FSDP, "TRAINED": verl_keys.TRAINED}
BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def code(text: str, separator: str = "<br>") -> str:
    return separator.join(f"`{word}`" for word in text.split())


def accepted_values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(accepted_values, schema["anyOf"]))
    if "enum" in schema:
        return code(" ".join(schema["enum"]), ", ")
    if schema["type"] == "array":
        return f"list of {accepted_values(schema.get('items') or schema['prefixItems'][0])}"
    bounds = ", ".join(f"{sign} {schema[name]}" for name, sign in BOUNDS.items() if name in schema)
    return f"{schema['type'].replace('object', 'dict')} {bounds}".strip()


def config_page() -> str:
    rows_by_section: dict[str, list[list[str]]] = {}
    for key, field in FIELDS.items():
        section, _, name = key.rpartition(".")
        default = f"follows `{other}`" if (other := followed_key(key)) else code(as_text(field.default))
        values = accepted_values(TypeAdapter(field.rebuild_annotation()).json_schema())
        rows_by_section.setdefault(section, []).append([code(name), default, values, field.description or ""])
    header = ["Key", "Default", "Values", "Meaning"]
    sections = [f"### `{section}`\n\n{table(header, rows)}" for section, rows in rows_by_section.items()]
    return "\n".join([GENERATED, CONFIG_PAGE, *sections])


def unsupported_row(entry: Unsupported) -> list[str]:
    harmless = code(" ".join(map(as_text, (None, *entry.harmless))), ", ")
    harmless += ", or a value that changes nothing" if entry.harmless_if else ""
    harmless += " (a column name only in a config file)" if entry.harmless_only_in_files else ""
    return [f"{entry.feature}. {entry.advice}".strip(), code(entry.keys), harmless]


def verl_page() -> str:
    renamed = [[code(old), code(new)] for old, new in verl_keys.RENAMED.items()]
    for key, values in verl_keys.RENAMED_VALUES.items():
        renamed += [[f"`{key}={as_text(old)}`", f"`{key}={as_text(new)}`"] for old, new in values.items()]
    no_effect = [[why[0].upper() + why[1:], code(keys)] for why, keys in verl_keys.NO_EFFECT.items()]
    unsupported = [unsupported_row(entry) for entry in verl_keys.UNSUPPORTED]
    for key, features in verl_keys.UNSUPPORTED_VALUES.items():
        unsupported += [[f"{feature}.", f"`{key}={value}`", ""] for value, feature in features.items()]
    parts = {
        "Renamed": table(["verl's name", "Current name"], renamed),
        "Without effect on results": table(["Why", "Keys"], no_effect),
        "Unsupported": table(["Feature", "Keys", "Accepted values"], unsupported),
    }
    tables = "\n".join(f"## {title}\n\n{body}" for title, body in parts.items())
    for name, pattern in GROUPS.items():
        tables = tables.replace(pattern, name)
    legend = table(
        ["Name", "Any of"], ([code(name), code(" ".join(expand(keys)), ", ")] for name, keys in GROUPS.items())
    )
    return "\n".join([GENERATED, VERL_PAGE, legend, tables])


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {folder / "config.md": config_page(), folder / "from-verl.md": verl_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
