from typing import TypeVar

Function = TypeVar("Function")


def rollout_trace_op(function: Function) -> Function:
    """verl's tools carry this decorator. There are no traces here, so it changes nothing."""
    return function
