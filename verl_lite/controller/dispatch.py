"""How one call on the driver becomes calls on the ranks, and how their results become one."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, cast

from verl_lite.batch import Batch
from verl_lite.batch.partition import balance

Item = TypeVar("Item")
Method = TypeVar("Method", bound=Callable[..., Any])


class Dispatch(Enum):
    BROADCAST = "broadcast"
    """Every rank gets the arguments. The result is a list by rank."""
    RANK_ZERO = "rank_zero"
    """Only rank 0 runs, and its result is returned."""
    DATA_PARALLEL = "data_parallel"
    """The first argument, a `Batch`, is split by tokens. Each rank returns a row for each of its rows."""
    SCATTER = "scatter"
    """The first argument is a list with an item for each set of replicas, and so is the result."""


@dataclass(frozen=True)
class MethodSpec:
    dispatch: Dispatch
    slow: bool


def register(dispatch: Dispatch = Dispatch.BROADCAST, *, slow: bool = False) -> Callable[[Method], Method]:
    """Let the driver call this method. A `slow` one may be silent for `watchdog.startup_timeout_s`."""
    if not isinstance(dispatch, Dispatch):
        raise TypeError("Write @register() or @register(Dispatch.DATA_PARALLEL), with parentheses")

    def mark(method: Method) -> Method:
        method.method_spec = MethodSpec(dispatch, slow)  # type: ignore[attr-defined]
        return method

    return mark


def scattered(items: list[Item]) -> Item:
    """A typed handle has its role's own signatures, so this stands for the list that `SCATTER` deals out."""
    return cast(Item, items)


def gathered(result: Item) -> list[Item]:
    """Through a typed handle, this stands for the list that `BROADCAST` or `SCATTER` returns."""
    return cast(list[Item], result)


def registered_methods(role: object) -> dict[str, MethodSpec]:
    members = {name: getattr(type(role), name, None) for name in dir(type(role))}
    return {name: member.method_spec for name, member in members.items() if member and hasattr(member, "method_spec")}


@dataclass(frozen=True)
class Scatter:
    """`shares` holds the arguments of each set of `replicas` neighbouring ranks; `gather` takes results by rank."""

    shares: list[tuple[Any, ...]]
    replicas: int
    gather: Callable[[list[Any]], Any]


def scatter(dispatch: Dispatch, args: tuple[Any, ...], world_size: int, replicas: int) -> Scatter:
    if dispatch is Dispatch.BROADCAST:
        return Scatter([args], world_size, list)
    if dispatch is Dispatch.RANK_ZERO:
        return Scatter([args], 1, lambda results: results[0])
    if dispatch is Dispatch.SCATTER:
        if len(args[0]) != world_size // replicas:
            raise ValueError(f"A scattered argument needs {world_size // replicas} items, not {len(args[0])}")
        return Scatter([(item, *args[1:]) for item in args[0]], replicas, lambda results: results[::replicas])
    if not args or not isinstance(args[0], Batch):
        raise TypeError("The first argument of a data-parallel method must be a Batch")
    rows = balance(args[0], world_size // replicas)

    def gather(results: list[Any]) -> Batch:
        parts = results[::replicas]
        for index, (part, given) in enumerate(zip(parts, rows, strict=True)):
            if not isinstance(part, Batch) or len(part) != len(given):
                raise TypeError(f"Rank {index * replicas} must return a Batch with the {len(given)} rows it was given")
        return Batch.reassemble(parts, rows)

    return Scatter([(args[0].take(some), *args[1:]) for some in rows], replicas, gather)
