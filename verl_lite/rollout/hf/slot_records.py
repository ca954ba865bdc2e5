"""What the decoder has recorded of each token, on the host. It lies by KV slot, so a shared prefix has it once."""

import numpy as np


class SlotRecords:
    def __init__(self) -> None:
        self._arrays: dict[str, np.ndarray] = {}

    def write(self, kv_slots: np.ndarray, records: dict[str, np.ndarray]) -> None:
        """Each array is [token, width, ...]. The width may differ from call to call."""
        for name, values in records.items():
            array = self._arrays.get(name, values[:0])
            missing_slots = max(0, int(kv_slots.max(initial=-1)) + 1 - len(array))
            missing_width = max(0, values.shape[1] - array.shape[1])
            if missing_slots or missing_width:
                growth = max(missing_slots, len(array) // 2) if missing_slots else 0
                array = np.pad(array, [(0, growth), (0, missing_width), *[(0, 0)] * (array.ndim - 2)])
            array[kv_slots, : values.shape[1]] = values
            self._arrays[name] = array

    def read(self, name: str, kv_slots: np.ndarray) -> np.ndarray | None:
        return self._arrays[name][kv_slots] if name in self._arrays else None
