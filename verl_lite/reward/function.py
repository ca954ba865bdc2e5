"""verl's contract for a reward function: how it is found and what it is passed."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from verl_lite.reward import scorers
from verl_lite.reward.aliases import advice_on, provide_verl

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)
MODULE_PREFIX = "pkg://"
ROOT_PACKAGE = "reward_folder"


class UnusableFunctionError(Exception):
    """The message says all; a traceback would add nothing."""


@dataclass(frozen=True)
class FunctionSpec:
    path: str | None  # A file, or `pkg://` and a module. None is the built-in scorers.
    name: str
    kwargs: dict[str, Any]
    batched: bool

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.path else "the built-in scorer"


def load_function(spec: FunctionSpec) -> tuple[Callable[[tuple[Any, ...]], Any], bool]:
    """Returns a caller that takes the values of `ARGUMENTS` in order, and whether the function needs a ground truth."""
    function = _import_function(spec.path, spec.name) if spec.path else scorers.compute_score
    offered = BATCH_ARGUMENTS if spec.batched else ARGUMENTS
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = {name: place for place, name in enumerate(offered) if takes_any or name in signature.parameters}
    try:
        signature.bind(**dict.fromkeys([*wanted, *spec.kwargs]))
    except TypeError as error:
        advice = f"It is called by keyword with any of {', '.join(offered)}, and all of its reward_kwargs."
        if set(ARGUMENTS if spec.batched else BATCH_ARGUMENTS) & set(signature.parameters):
            advice += f" Its names suggest reward.reward_manager.name={'naive' if spec.batched else 'batch'}."
        raise UnusableFunctionError(f"its signature {signature} does not fit: {error}.\n{advice}") from None

    def call(values: tuple[Any, ...]) -> Any:
        return function(**{name: values[place] for name, place in wanted.items()} | spec.kwargs)

    truth = offered[ARGUMENTS.index("ground_truth")]
    return call, truth in signature.parameters and truth not in spec.kwargs


def _import_function(source: str, name: str) -> Callable[..., Any]:
    provide_verl()
    module = _import_module(source) if source.startswith(MODULE_PREFIX) else _import_file(Path(source))
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in inspect.getmembers(module, inspect.isfunction) if not key.startswith("_")]
        raise UnusableFunctionError(
            f"the file has no such function. It has: {', '.join(defined) or 'none'}. "
            "Check reward.custom_reward_function.name."
        )
    return getattr(module, name)


def _import_module(source: str) -> ModuleType:
    name = source.removeprefix(MODULE_PREFIX).replace("/", ".")
    sys.path.append(os.getcwd())  # `python -m` puts it there, and the `verl-lite` command does not.
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UnusableFunctionError(
            f"there is no module {error.name} in the working directory or on PYTHONPATH. "
            f"Check reward.custom_reward_function.path.{advice_on(error)}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UnusableFunctionError("there is no such file. Check reward.custom_reward_function.path.")
    # Under its own name, so that its neighbours, pickle and multiprocessing find the same module.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    loader = SourceFileLoader("custom_reward" if taken else path.stem, str(path))
    # As with `python -m`, the spec has the full name, from which relative imports start.
    module_spec = spec_from_file_location(f"{_package_of(path.parent)}.{loader.name}", path, loader=loader)
    assert module_spec is not None
    module_spec.submodule_search_locations = None
    module = sys.modules[loader.name] = module_from_spec(module_spec)
    module.__name__ = loader.name
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    return module


def _package_of(folder: Path) -> str:
    """Name the folder as a package. It is imported only if the file has a relative import."""
    root = next(parent for parent in (folder, *folder.parents) if not (parent / "__init__.py").is_file())
    sys.modules[ROOT_PACKAGE] = ModuleType(ROOT_PACKAGE)
    sys.modules[ROOT_PACKAGE].__path__ = [str(root)]
    sys.path.append(str(root))  # A package's files may also import each other by their full names.
    return ".".join([ROOT_PACKAGE, *folder.relative_to(root).parts])
