"""What a mix of sources must satisfy as a whole."""

from collections.abc import Iterator

from verl_lite.config.keys import FIELDS
from verl_lite.config.schema import Config
from verl_lite.config.violations import Violation, violation

SOURCES = "data.sources"


def sources(config: Config) -> Iterator[Violation]:
    data = config.data
    if not data.sources:
        return
    for name in ("train_files", "val_files"):
        if getattr(data, name) not in (None, [], FIELDS[f"data.{name}"].default):
            yield violation(f"data.{name}", f"a mix reads only its sources. Move it to {SOURCES}.NAME.{name}.", [])
    if data.sampler.class_path:
        yield violation("data.sampler.class_path", "the weights choose a mix's rows, so it takes no sampler.", None)
    if config.sft.enable:
        yield violation(SOURCES, "supervised fine-tuning takes no mix. List the files in data.train_files.")
    for name in data.sources:
        yield from _source(config, name)
    if not config.only_evaluates:
        yield from _weights(config)


def _source(config: Config, name: str) -> Iterator[Violation]:
    source = config.data.sources[name]
    key = f"{SOURCES}.{name}"
    if not name.isidentifier():
        yield violation(key, "a source's name is part of keys and metrics. Use letters, digits and underscores.")
    own = source.overrides()
    is_drawn = any(weight for _, weight in source.schedule)
    if not own["data.train_files"] and (is_drawn or not own["data.val_files"]):
        others = [other for other in config.data.sources if other != name]
        known = f" The other sources are {', '.join(others)}." if others else ""
        yield violation(key, f"this source has no training rows. Give it train_files or a generator.{known}")
    if source.generator.path and source.train_files:
        yield violation(f"{key}.generator", "a source has train_files or a generator, and not both.")
    for length in ("max_prompt_length", "max_response_length"):
        wanted = getattr(source, length)
        limit = getattr(config.data, length)
        if wanted and wanted > limit:
            longest = max(getattr(one, length) or 0 for one in config.data.sources.values())
            yield violation(f"data.{length}", f"{limit} bounds all sources, but {key}.{length} is {wanted}.", longest)


def _weights(config: Config) -> Iterator[Violation]:
    """Between the schedules' steps the weights are linear, so their sum is least at one of those."""
    sources = config.data.sources.values()
    for step in sorted({1, *(step for source in sources for step, _ in source.schedule if step > 1)}):
        if not any(source.weight_at(step) for source in sources):
            yield violation(SOURCES, f"every weight is 0 at step {step}, so no row could be drawn.")
            return
