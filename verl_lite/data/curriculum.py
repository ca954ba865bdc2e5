"""Lets the user's class choose the training rows, and tells it how each one scored."""

import base64
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from verl_lite.config.schema import DataConfig
from verl_lite.data.prompts import PromptSet
from verl_lite.data.records import Record, preview
from verl_lite.data.sampler import PromptSampler
from verl_lite.data.user_code import find_in, refusing
from verl_lite.supervisor.calls import UnusableProgramError

METHODS = ("sample", "update", "state_dict", "load_state_dict")
ADVICE = (
    "\nThe class gets the rows, and needs sample(count, rng), update(index, scores), state_dict() and "
    "load_state_dict(state). A sampler that was written for verl must be ported to those (see docs/data.md)."
)


class Curriculum(PromptSampler):
    """An epoch still ends when as many rows have been drawn as there are."""

    def __init__(self, config: DataConfig, prompts: PromptSet, seed: int) -> None:
        super().__init__(len(prompts), False, seed)
        settings = config.sampler
        with refusing(f"data.sampler ({settings.class_name} in {settings.class_path})", ADVICE):
            kind = find_in(str(settings.class_path), settings.class_name, "data.sampler")
            missing = [name for name in METHODS if not callable(getattr(kind, name, None))]
            if missing:
                raise UnusableProgramError(f"it has no method {', '.join(missing)}.")
            self._theirs = kind(_Columns(prompts), **settings.kwargs)
            self.state()  # A state that cannot be saved would otherwise show only at the first checkpoint.

    def take(self, count: int, step: int = 1) -> np.ndarray:
        super().take(count)
        chosen = self._theirs.sample(count, np.random.default_rng([self._seed, self.epoch, self._position]))
        rows = np.array(chosen)
        if rows.shape != (count,) or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= self._rows:
            raise ValueError(f"data.sampler must return {count} indices below {self._rows}, not {preview(chosen)}")
        return rows

    def observe(self, row: int, scores: list[float]) -> None:
        self._theirs.update(row, scores)

    def state(self) -> dict[str, Any]:
        # JSON would turn a dict's integer keys into text, and cannot hold an array.
        return super().state() | {"curriculum": base64.b64encode(pickle.dumps(self._theirs.state_dict())).decode()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if "curriculum" in state:
            self._theirs.load_state_dict(pickle.loads(base64.b64decode(state["curriculum"])))


class _Columns(Sequence[Record]):
    """Each row as its file had it."""

    def __init__(self, prompts: PromptSet) -> None:
        self._prompts = prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: Any) -> Any:
        return self._prompts[index].columns
