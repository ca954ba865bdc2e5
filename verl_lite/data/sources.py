"""The rows of a split: from files, the Hugging Face hub or verl's `custom_cls`, then through the user's function."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from itertools import chain, groupby, islice
from typing import Any

from omegaconf import OmegaConf

from verl_lite.config.mix import GENERATOR_PREFIX, GeneratorConfig
from verl_lite.config.multi_turn import VERIFIERS_PREFIX
from verl_lite.config.schema import DataConfig
from verl_lite.data.arrow import rows_of
from verl_lite.data.files import read_files
from verl_lite.data.records import Place, Record, logger, preview
from verl_lite.data.user_code import find_in, refusing
from verl_lite.errors import DataError
from verl_lite.supervisor.calls import UnusableProgramError

Rows = Iterator[tuple[Place, Record]]
Readers = Mapping[str, Callable[[str], Rows]]  # For each prefix, what reads a source that starts with it.
HUB_PREFIX = "hub://"
HOW_TO_PORT = (
    "\nA custom_cls works here if it imports nothing of verl, and its items are rows with a prompt. To port a subclass "
    "of RLHFDataset, put what it does to each row into a function, and set data.map_function.path (see docs/data.md)."
)


def read_rows(
    sources: Sequence[str], split: str, config: DataConfig, tokenizer: Any, readers: Readers | None = None
) -> Rows:
    if config.custom_cls.path:
        rows = _of_custom_class(sources, config, tokenizer)
    else:
        rows = _of_sources(sources, config, {HUB_PREFIX: _of_the_hub, **(readers or {})})
    return _mapped(rows, split, config) if config.map_function.path else rows


def local_patterns(config: DataConfig) -> list[str]:
    """The entries of `train_files` and `val_files` that are known to be files."""
    named = [] if config.custom_cls.path else [*config.train_files, *(config.val_files or ())]
    return [source for source in named if not source.startswith((HUB_PREFIX, VERIFIERS_PREFIX, GENERATOR_PREFIX))]


def generated_rows(settings: GeneratorConfig, source: str) -> Rows:
    """The first rows that a source's generator gives, which may be endless."""
    split = source.removeprefix(GENERATOR_PREFIX)
    with refusing(f"The generator ({settings.name} in {settings.path})"):
        function = find_in(str(settings.path), settings.name, "generator")
        arguments = _accepted(function, {"split": split})
        if settings.val_rows and not arguments:
            raise UnusableProgramError("it has no parameter `split`, so it would validate on its training rows.")
        rows = function(**arguments | settings.kwargs)
        for number, row in enumerate(islice(rows, settings.train_rows if split == "train" else settings.val_rows), 1):
            place = Place(f"{settings.name}({split!r})", number)
            if not isinstance(row, Mapping):
                raise DataError(f"{place} is {preview(row)}, and not a dict of columns.")
            yield place, _without_arrays(row)


def _of_sources(sources: Sequence[str], config: DataConfig, readers: Readers) -> Rows:
    for reader, some in groupby(sources, lambda source: readers.get(f"{source.partition('://')[0]}://")):
        if reader:
            for source in some:
                yield from reader(source)
        else:
            yield from read_files(list(some), config)


def _of_the_hub(source: str) -> Rows:
    name, *rest = re.split(r":(?![^\[]*\])", source.removeprefix(HUB_PREFIX))  # A split may be a slice: train[:100].
    if not (name and rest and all(rest) and len(rest) <= 2):
        raise DataError(f"{source} names no split. Write {HUB_PREFIX}OWNER/NAME:SPLIT, or OWNER/NAME:SUBSET:SPLIT.")
    if find_spec("datasets") is None:
        raise DataError(
            f'{source} needs the datasets package. Run pip install ".[datasets]" in the verl_lite checkout.'
        )
    from datasets import load_dataset

    try:
        tables = load_dataset(name, *rest[:-1], split=rest[-1]).with_format("arrow").iter(batch_size=64)
        for row, record in enumerate(chain.from_iterable(map(rows_of, tables)), 1):
            yield Place(source, row), record
    except Exception as error:  # The hub's client and each format's reader share no base class.
        raise DataError(f"{source} cannot be loaded: {error}") from error


def _of_custom_class(sources: Sequence[str], config: DataConfig, tokenizer: Any) -> Rows:
    path = str(config.custom_cls.path)
    name = config.custom_cls.name
    settings = OmegaConf.create(config.model_dump())
    offered = {
        "data_files": list(sources),
        "tokenizer": tokenizer,
        "processor": None,
        "config": settings,
        "max_samples": -1,
    }
    with refusing(f"data.custom_cls ({name} in {path})", HOW_TO_PORT):
        kind = find_in(path, name, "data.custom_cls")
        rows = kind(**_accepted(kind, offered))
        items = (rows[index] for index in range(len(rows))) if hasattr(rows, "__len__") else rows
        for row, item in enumerate(items, 1):
            prompt = item.get("raw_prompt", item.get(config.prompt_key)) if isinstance(item, Mapping) else None
            if prompt is None:
                shown = preview(list(item) if isinstance(item, Mapping) else item)
                raise DataError(f"Item {row} of {name} has no raw_prompt or {config.prompt_key}: {shown}.{HOW_TO_PORT}")
            others = {column: value for column, value in item.items() if column != "raw_prompt"}
            yield Place(str(name), row), _without_arrays(others | {config.prompt_key: prompt})


def _mapped(rows: Rows, split: str, config: DataConfig) -> Rows:
    settings = config.map_function
    subject = f"data.map_function ({settings.name} in {settings.path})"
    with refusing(subject):
        function = find_in(str(settings.path), settings.name, "data.map_function")
        kwargs = _accepted(function, {"split": split}) | settings.kwargs

    seen = 0
    kept = 0
    for place, record in rows:
        seen += 1
        with refusing(f"On {place}, {subject}"):
            result = function(record, **kwargs)
        result = _without_arrays(result)
        if not isinstance(result, dict | bool | None):
            raise DataError(f"On {place}, {subject} returned {preview(result)}, not a dict, True, False or None.")
        if isinstance(result, dict):
            kept += 1
            yield place, record | result
        elif result:
            kept += 1
            yield place, record

    if not kept:
        raise DataError(
            f"{subject} kept none of the {seen} {split} rows. It must return the row, or True, to keep one."
        )
    if kept < seen:
        logger.info(f"data.map_function kept {kept:,} of {seen:,} {split} rows.")


def _accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def _without_arrays(value: Any) -> Any:
    """pandas and torch hand over arrays where a file has lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _without_arrays(item) for name, item in value.items()}
    return list(map(_without_arrays, value)) if isinstance(value, list) else value
