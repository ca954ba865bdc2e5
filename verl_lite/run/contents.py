"""Checksums of the data and the code that a config names, which tell whether they were edited between two launches."""

import ast
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from verl_lite.config.keys import value_of
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.schema import Config
from verl_lite.data.files import find_files
from verl_lite.errors import DataError
from verl_lite.utils.checksums import checksum_of

DATA_KEYS = ("data.train_files", "data.val_files")
ROW_CODE_KEYS = ("data.map_function.path", "data.custom_cls.path")
LIBRARY_KEY = "actor_rollout_ref.model.external_lib"
TOOL_CONFIG_KEY = f"{MULTI_TURN}.tool_config_path"
CODE_KEYS = (
    *ROW_CODE_KEYS,
    "data.sampler.class_path",
    "reward.custom_reward_function.path",
    LIBRARY_KEY,
    f"{MULTI_TURN}.function_tool_path",
    f"{MULTI_TURN}.environment.path",
    f"{MULTI_TURN}.agent.path",
    TOOL_CONFIG_KEY,
)
TOOL_CLASS = re.compile(rb"class_name\W+([\w.]+)")
OWN_PACKAGE = Path(__file__).resolve().parents[1]


def content_of(key: str) -> str:
    """The name under which a change of the key's files is reported."""
    return f"the content of {key}"


def content_checksums(config: Config) -> dict[str, str]:
    """What is no file here, such as a hub data set or an installed package, has no entry."""
    files: dict[str, list[Path]] = defaultdict(list)
    for own in config.by_source().values():
        for key in DATA_KEYS:
            files[key] += _data_files(value_of(own, key) or [])
        for key in CODE_KEYS:
            source = value_of(own, key)
            if source:
                files[key] += _code_files(f"pkg://{source}" if key == LIBRARY_KEY else source, key == TOOL_CONFIG_KEY)
    for name, one in config.data.sources.items():
        if one.generator.path:
            files[f"data.sources.{name}.generator.path"] = _code_files(one.generator.path, names_classes=False)
    checksums = {}
    for key, paths in files.items():
        with suppress(OSError):  # The pre-flight reports a file that cannot be read.
            joined = " ".join(map(_checksum, paths))
            if joined:
                checksums[content_of(key)] = f"{zlib.crc32(joined.encode()):08x}"
    return checksums


def _data_files(patterns: list[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        with suppress(DataError):
            files += find_files(pattern)
    return files


def _code_files(source: str, names_classes: bool) -> list[Path]:
    """The file, and the user's files that it imports, however indirectly."""
    roots = [Path.cwd(), *map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    if source.startswith("pkg://"):
        files = list(_module_files(source.removeprefix("pkg://").replace("/", "."), roots))
    else:
        files = [Path(source.removeprefix("file://")).expanduser().absolute()]
        roots.insert(0, files[0].parent)
    if names_classes:
        with suppress(OSError):
            for name in TOOL_CLASS.findall(files[0].read_bytes()):
                files += _module_files(name.decode(), roots)
    for file in files:  # The list grows as it is read.
        for imported in _imports_of(file, roots):
            if imported not in files and not imported.resolve().is_relative_to(OWN_PACKAGE):
                files.append(imported)
    return files


def _imports_of(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}", places)


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs. Its last part may be a class or a function."""
    for root in roots:
        place = root
        for part in filter(None, name.split(".")):
            place /= part
            yield from filter(Path.is_file, (place / "__init__.py", place.with_name(f"{part}.py")))


def _checksum(path: Path) -> str:
    status = path.stat()
    return _checksum_at(path.resolve(), status.st_size, status.st_ctime_ns)


@cache
def _checksum_at(path: Path, size: int, changed_at: int) -> str:
    """The runs of a sweep share their files, which may be large."""
    return checksum_of(path)
