"""Training data that an earlier release read otherwise, and whose fingerprint in its checkpoints therefore differs."""

from typing import Any

import pyarrow.parquet as pq

from verl_lite.config.schema import Config
from verl_lite.data.arrow import needs_decoding
from verl_lite.data.files import PARQUET_SUFFIXES, SEPARATORS, find_files
from verl_lite.data.prompts import PromptSet
from verl_lite.data.sources import local_patterns


def was_misread(config: Config, prompts: PromptSet, state: dict[str, Any]) -> bool:
    """Whether the release that saved `state` may have made other prompts of these files."""
    if "version" in state:
        return False
    patterns = set(config.data.train_files) & set(local_patterns(config.data))
    files = [file for pattern in patterns for file in find_files(pattern)]
    # The first release changed line ends in a table's cells, and lost the columns in partitions' names.
    if "run" not in state and any(file.suffix.lower() in SEPARATORS or "=" in file.parent.name for file in files):
        return True
    # Up to 0.1.0, JSON columns and the arguments of a history's calls were taken as they were stored.
    schemas = [pq.read_schema(file) for file in files if file.suffix.lower() in PARQUET_SUFFIXES]
    if any(needs_decoding(field) for schema in schemas for field in schema):
        return True
    return any("tool_calls" in message for prompt in prompts for message in prompt.messages)
