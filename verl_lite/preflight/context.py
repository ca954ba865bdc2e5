"""What the pre-flight has settled, and the rest of a run reads."""

from dataclasses import dataclass
from functools import cached_property

from verl_lite.config.plan import Plan, make_plan, total_steps
from verl_lite.config.schema import Config
from verl_lite.preflight.inputs import Inputs
from verl_lite.preflight.memory import Choices


@dataclass(frozen=True)
class RunContext:
    """`config` has no `auto` and no relative path left. `chosen` holds its values that come from the GPU's memory."""

    config: Config
    inputs: Inputs
    chosen: Choices

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.config)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, len(self.inputs.train))

    @cached_property
    def vocabulary_size(self) -> int:
        """The tokenizer's. The model's may be larger."""
        return max(self.inputs.tokenizer.get_vocab().values()) + 1
