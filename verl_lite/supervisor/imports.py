"""Imports a user's file inside a supervised process, with stand-ins for the parts of verl that it may need."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

from verl_lite.supervisor.calls import UnusableProgramError

MODULE_PREFIX = "pkg://"
ROOT_PACKAGE = "user_folder"
ALIASES = Path(__file__).parents[1] / "verl_aliases"
_packages: dict[Path, str] = {}
_folders: set[Path] = set()
_sources: dict[Path, bytes] = {}


def absolute_source(source: str) -> str:
    """A source is a file, with or without `file://`, or `pkg://` and a module."""
    if "://" in source and not source.startswith("file://"):
        return source
    return str(Path(source.removeprefix("file://")).expanduser().absolute())


def import_source(source: str, key: str, beside: Path | None = None) -> ModuleType:
    """`key` is the setting that named it. A module may also be in the folder `beside`."""
    provide_verl()
    if beside:
        sys.path.append(str(beside))
    if source.startswith(MODULE_PREFIX):
        return _import_module(source.removeprefix(MODULE_PREFIX).replace("/", "."), key)
    if not Path(source).is_file():
        raise UnusableProgramError(f"there is no such file. Check {key}.")
    return _import_file(Path(source))


@cache
def provide_verl() -> None:
    """An installed verl is left alone. A folder that is only named verl, such as its checkout, does not count."""
    found = find_spec("verl")
    if found is None or found.origin is None:
        sys.path.append(str(ALIASES))


def advice_on(error: BaseException) -> str:
    """What to add to the report of an error that comes from asking for a part of verl that is not here."""
    module = error.name if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        module = getattr(error.obj, "__package__", None)
    if (module or "").partition(".")[0] != "verl" or str(ALIASES) not in sys.path:
        return ""
    scorers = _modules_in_alias("utils/reward_score")
    tools = _modules_in_alias("tools")
    return (
        "\nverl is not installed. Of its code, your files can import only verl.utils.reward_score, with "
        f"default_compute_score, {scorers} (see docs/rewards.md), and verl.tools, with {tools} (see docs/agents.md). "
        "Copy anything else into a file beside yours, or remove the import."
    )


def _modules_in_alias(package: str) -> str:
    return ", ".join(sorted(path.stem for path in ALIASES.glob(f"verl/{package}/[!_]*.py")))


def _import_module(name: str, key: str) -> ModuleType:
    sys.path.append(os.getcwd())  # `python -m` puts it there, and the `verl-lite` command does not.
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UnusableProgramError(
            f"there is no module {error.name} in the working directory or on PYTHONPATH. Check {key}.{advice_on(error)}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    _put_first(path.parent)
    # Under its own name, so that its neighbours, pickle and multiprocessing find the same module.
    name = path.stem
    source = path.read_bytes()
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            if _sources.setdefault(path, source) == source:
                return sys.modules[name]
            break  # It has been edited since a notebook's earlier run.
        name = f"custom_{name}"
    loader = SourceFileLoader(name, str(path))
    # As with `python -m`, the spec has the full name, from which relative imports start.
    module_spec = spec_from_file_location(f"{_package_of(path.parent)}.{name}", path, loader=loader)
    assert module_spec is not None
    module_spec.submodule_search_locations = None
    module = module_from_spec(module_spec)
    sys.modules[name] = module
    module.__name__ = name
    try:
        exec(loader.source_to_code(source, path), vars(module))  # Cached bytecode would miss an edit within a second.
    except BaseException:
        del sys.modules[name]
        raise
    _sources[path] = source
    return module


def _put_first(folder: Path) -> None:
    """Two of the user's folders may each have a common.py, and a file must get the one beside it."""
    others = _folders - {folder}
    _folders.add(folder)
    sys.path.insert(0, str(folder))
    for neighbour in iter_modules([str(folder)]) if others else ():
        file = getattr(sys.modules.get(neighbour.name), "__file__", None)
        if not file:
            continue
        found_in = Path(file).parents[1 if Path(file).stem == "__init__" else 0]
        if found_in in others:
            for name in [name for name in sys.modules if name.partition(".")[0] == neighbour.name]:
                del sys.modules[name]


def _package_of(folder: Path) -> str:
    """Name the folder as a package. It is imported only if the file has a relative import."""
    root = next(parent for parent in (folder, *folder.parents) if not (parent / "__init__.py").is_file())
    if root not in _packages:
        name = f"{ROOT_PACKAGE}_{len(_packages)}"
        _packages[root] = name
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root)]
        sys.path.append(str(root))  # A package's files may also import each other by their full names.
    return ".".join([_packages[root], *folder.relative_to(root).parts])
