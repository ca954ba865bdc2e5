"""An array that one worker leaves for another. The driver passes on only a reference to it."""

import numpy as np
import ray


class Parcel:
    """The array lies in Ray's object store for as long as anybody holds this, and its maker lives.

    One that must `outlive_its_maker` carries the array itself.
    """

    def __init__(self, array: np.ndarray, outlive_its_maker: bool = False) -> None:
        self._content = ray.put(array) if ray.is_initialized() and not outlive_its_maker else array

    def open(self) -> np.ndarray | None:
        """None if it was lost with the worker that made it."""
        if isinstance(self._content, np.ndarray):
            return self._content
        try:
            array: np.ndarray = ray.get(self._content)
        except ray.exceptions.ObjectLostError:
            return None
        return array
