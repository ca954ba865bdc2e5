"""Which slots of the KV pool are in use, and which hold tokens that another request can reuse."""

from bisect import bisect_left, insort

import numpy as np

from verl_lite.batch.context import KEY_BYTES_A_TOKEN, Context
from verl_lite.batch.prefix_tree import common_length

NO_SLOTS = np.empty(0, np.int32)


class KVSlots:
    """The KV pool's allocator and prefix cache. A slot holds one token's keys and values.

    A slot is free when it has no users. A cached prefix is one more user of its slots, until `make_room` needs them.
    Low slots are taken first, so that `size`, the number of slots that were ever taken, stays small.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._in_use = 0
        self._users = np.zeros(0, np.int32)
        self._prefixes: dict[bytes, np.ndarray] = {}  # The least recently used prefix is first.
        self._sorted_keys: list[bytes] = []

    def make_room(self, count: int) -> bool:
        """Forget cached prefixes until `count` slots are free. Returns whether they are."""
        while self.capacity - self._in_use < count:
            key = self._oldest_evictable_prefix()
            if key is None:
                return False
            self.forget(key)
        return True

    def take(self, count: int) -> np.ndarray:
        """Allocate `count` slots, for which `make_room` must have found room."""
        freed: np.ndarray = NO_SLOTS
        if self._in_use < self.size:
            freed = np.flatnonzero(self._users[: self.size] == 0)[:count]
        old_size = self.size
        self.size += count - len(freed)
        if self.size > len(self._users):
            self._users = np.concatenate([self._users, np.zeros(self.size, np.int32)])
        slots = np.concatenate([freed, np.arange(old_size, self.size)], dtype=np.int32)
        self._users[slots] = 1
        self._in_use += count
        return slots

    def release(self, slots: np.ndarray) -> None:
        self._users[slots] -= 1
        self._in_use -= int(np.count_nonzero(self._users[slots] == 0))

    def reuse(self, key: bytes) -> np.ndarray:
        """The slots of the longest cached prefix of the key's tokens, with the caller as one more user."""
        # In sorted order, the longest match is a neighbour.
        index = bisect_left(self._sorted_keys, key)
        neighbours = self._sorted_keys[max(0, index - 1) : index + 1]
        matches = [(_common_tokens(key, neighbour), neighbour) for neighbour in neighbours]
        length, best_key = max(matches, default=(0, b""))
        if length < 1:
            return NO_SLOTS
        self._prefixes[best_key] = self._prefixes.pop(best_key)  # This makes it the most recently used.
        return self.share(self._prefixes[best_key][:length])

    def share(self, slots: np.ndarray) -> np.ndarray:
        self._users[slots] += 1
        return slots

    def remember(self, key: bytes, slots: np.ndarray) -> None:
        if len(slots) and key not in self._prefixes:
            self._prefixes[key] = slots.copy()
            self._users[slots] += 1
            insort(self._sorted_keys, key)

    def forget(self, key: bytes) -> None:
        if key in self._prefixes:
            self.release(self._prefixes.pop(key))
            del self._sorted_keys[bisect_left(self._sorted_keys, key)]

    def _oldest_evictable_prefix(self) -> bytes | None:
        for key, slots in self._prefixes.items():
            # Whoever uses a slot also uses those before it, so the last one shows whether any would come free.
            if self._users[slots[-1]] == 1:
                return key
        return None


def prefix_key(context: Context, rope_kind: int) -> bytes:
    """The context's key without its last token, which is decoded and not prefilled.

    What was computed with other rotary frequencies is of no use, so their kind comes first.
    """
    return np.int32(rope_kind).tobytes() + context.key()[:-KEY_BYTES_A_TOKEN]


def _common_tokens(one: bytes, other: bytes) -> int:
    common = common_length(np.frombuffer(one, np.int32), np.frombuffer(other, np.int32))
    return common - 1  # A key's first entry is its RoPE kind, not a token.
