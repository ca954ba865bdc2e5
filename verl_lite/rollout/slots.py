"""Which slots of the KV pool are in use, and which hold tokens that another request can reuse."""

from bisect import bisect_left, insort

import numpy as np

NO_SLOTS = np.empty(0, np.int32)


class Slots:
    """A slot holds one token's keys and values. It counts its users, and is free when it has none.

    A cached prefix is one more user of its slots, until `take` needs them. Low slots go first, so `size` stays small.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = self._in_use = 0
        self._users = np.zeros(0, np.int32)
        self._prefixes: dict[bytes, np.ndarray] = {}  # The least recently used is first.
        self._sorted: list[bytes] = []

    def make_room(self, count: int) -> bool:
        """Forget cached prefixes until `count` slots are free. Returns whether they are."""
        while self.capacity - self._in_use < count:
            # Whoever uses a slot also uses those before it, so the last one shows whether any would come free.
            unused = next((key for key, slots in self._prefixes.items() if self._users[slots[-1]] == 1), None)
            if unused is None:
                return False
            self.forget(unused)
        return True

    def take(self, count: int) -> np.ndarray:
        """`make_room` must have agreed."""
        reused = np.flatnonzero(self._users[: self.size] == 0)[:count] if self._in_use < self.size else NO_SLOTS
        start, self.size = self.size, self.size + count - len(reused)
        if self.size > len(self._users):
            self._users = np.concatenate([self._users, np.zeros(self.size, np.int32)])
        slots = np.concatenate([reused, np.arange(start, self.size)], dtype=np.int32)
        self._users[slots] = 1
        self._in_use += count
        return slots

    def release(self, slots: np.ndarray) -> None:
        self._users[slots] -= 1
        self._in_use -= int(np.count_nonzero(self._users[slots] == 0))

    def reuse(self, tokens: np.ndarray) -> np.ndarray:
        """The slots of the longest cached prefix of `tokens`, with the caller as one more user."""
        key = prefix_key(tokens)
        # In sorted order, the longest match is a neighbour.
        at = bisect_left(self._sorted, key)
        matches = [(_common_tokens(key, other), other) for other in self._sorted[max(0, at - 1) : at + 1]]
        length, best = max(matches, default=(0, b""))
        if not length:
            return NO_SLOTS
        self._prefixes[best] = self._prefixes.pop(best)
        self._users[self._prefixes[best][:length]] += 1
        return self._prefixes[best][:length]

    def remember(self, key: bytes, slots: np.ndarray) -> None:
        if key and key not in self._prefixes:
            self._prefixes[key] = slots.copy()
            self._users[slots] += 1
            insort(self._sorted, key)

    def forget(self, key: bytes) -> None:
        if key in self._prefixes:
            self.release(self._prefixes.pop(key))
            del self._sorted[bisect_left(self._sorted, key)]


def prefix_key(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32).tobytes()


def _common_tokens(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other)) // 4
    differs = np.frombuffer(one, np.int32, length) != np.frombuffer(other, np.int32, length)
    return int(differs.argmax()) if differs.any() else length
