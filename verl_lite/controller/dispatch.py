"""How one call on the driver becomes calls on the ranks, and how their results become one."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol, TypeVar, cast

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


class Dealer(Protocol):
    """Feeds `RayWorkerGroup.deal`. A share is the arguments of one call, by the index of its set of replicas."""

    def first_shares(self) -> dict[int, tuple[Any, ...]]:
        """There must be one for every set."""
        ...

    def more_shares(self) -> dict[int, tuple[Any, ...]]:
        """Only sets whose result has been collected may get one."""
        ...

    def collect(self, index: int, result: Any) -> None: ...


def registered_methods(role: object) -> dict[str, MethodSpec]:
    methods = {}
    for name in dir(type(role)):
        member = getattr(type(role), name, None)
        if member and hasattr(member, "method_spec"):
            methods[name] = member.method_spec
    return methods


@dataclass(frozen=True)
class Scatter:
    """`shares` holds the arguments of each set of `replicas` neighbouring ranks; `gather` takes results by rank."""

    shares: list[tuple[Any, ...]]
    replicas: int
    gather: Callable[[list[Any]], Any]


def scatter(dispatch: Dispatch, args: tuple[Any, ...], world_size: int, replicas: int) -> Scatter:
    if dispatch is Dispatch.BROADCAST:
        return Scatter(shares=[args], replicas=world_size, gather=list)
    if dispatch is Dispatch.RANK_ZERO:
        return Scatter(shares=[args], replicas=1, gather=lambda results: results[0])
    if dispatch is Dispatch.SCATTER:
        return _scatter_items(args, world_size // replicas, replicas)
    return _scatter_rows(args, world_size // replicas, replicas)


def _scatter_items(args: tuple[Any, ...], share_count: int, replicas: int) -> Scatter:
    items = args[0]
    if len(items) != share_count:
        raise ValueError(f"A scattered argument needs {share_count} items, not {len(items)}")
    shares = [(item, *args[1:]) for item in items]
    return Scatter(shares, replicas, gather=lambda results: results[::replicas])


def _scatter_rows(args: tuple[Any, ...], share_count: int, replicas: int) -> Scatter:
    if not args or not isinstance(args[0], Batch):
        raise TypeError("The first argument of a data-parallel method must be a Batch")
    batch = args[0]
    rows_by_share = balance(batch, share_count)

    def gather(results: list[Any]) -> Batch:
        parts = results[::replicas]
        for index, (part, rows) in enumerate(zip(parts, rows_by_share, strict=True)):
            if not isinstance(part, Batch) or len(part) != len(rows):
                raise TypeError(f"Rank {index * replicas} must return a Batch with the {len(rows)} rows it was given")
        return Batch.reassemble(parts, rows_by_share)

    shares = [(batch.take(rows), *args[1:]) for rows in rows_by_share]
    return Scatter(shares, replicas, gather)
