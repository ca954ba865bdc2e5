"""What a reward function is passed: verl's arguments, TRL's lists, and the columns of the row."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from verl_lite.data.columns import find_column

Form = Literal["single", "batch", "trl"]
VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")
# These come from the run, and hide a column of the same name.
OF_THE_RUN = ("uid", "split")
JUDGE_ADDRESS = "reward_router_address"
JUDGE_TOKENIZER = "reward_model_tokenizer"


@dataclass(frozen=True)
class RewardRequest:
    """`messages` is the whole conversation, of which the first `prompt_length` are the prompt."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: Any
    origin: str  # Such as "train.parquet, row 17".
    messages: list[dict[str, Any]] = field(default_factory=list)
    prompt_length: int = 0
    is_plain_text: bool = False
    response_ids: Iterable[Any] = ()
    columns: dict[str, Any] = field(default_factory=dict)
    uid: str = ""  # The responses to one visit of one prompt share it.
    split: str = "train"
    judge_address: str | None = None

    @property
    def prompt(self) -> list[dict[str, Any]]:
        return self.messages[: self.prompt_length]


Getter = Callable[[RewardRequest], Any]
SINGLE: dict[str, Getter] = {
    **{name: attrgetter(name) for name in (*VERLS, *OF_THE_RUN, "messages", "prompt")},
    "response_ids": lambda request: list(map(int, request.response_ids)),
}
PLURAL = {name: f"{name}s" for name in (*VERLS, *OF_THE_RUN, "prompt")}
OFFERED: dict[Form, dict[str, Getter]] = {
    "single": SINGLE,
    "batch": {PLURAL.get(name, name): getter for name, getter in SINGLE.items()},
    "trl": {
        "prompts": lambda request: request.prompt[0]["content"] if request.is_plain_text else request.prompt,
        "completions": lambda one: one.solution_str if one.is_plain_text else one.messages[one.prompt_length :],
        "completion_ids": SINGLE["response_ids"],
        "ground_truth": lambda request: request.columns.get("ground_truth", request.ground_truth),
        **{name: SINGLE[name] for name in ("data_source", "extra_info", *OF_THE_RUN)},
    },
}


@dataclass(frozen=True)
class Wants:
    """What the driver must know of a function. `defaults` are its parameters that keep theirs, whatever the row has."""

    name: str
    form: Form
    takes_ground_truth: bool
    required_columns: tuple[str, ...]
    defaults: tuple[str, ...]
    columns: tuple[str, ...]
    of_the_run: tuple[str, ...]
    calls_the_judge: bool


class Arguments:
    """A parameter that is none of ours gets the column of its name. Only verl's replace a default other than None."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        manager: str,
        kwargs: dict[str, Any],
        judge_tokenizer: Callable[[], Any] | None = None,
    ) -> None:
        """Under the manager `group`, a function of one `solution_str` can stand beside those that take lists."""
        self.signature = inspect.signature(function)
        every = self.signature.parameters.values()
        named = {one.name: one for one in every if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in every)
        is_trls = {"completions", "completion_ids"} & (named.keys() - kwargs.keys())
        batched = manager == "batch" or (manager == "group" and "solution_str" not in named)
        self.form: Form = "trl" if is_trls else "batch" if batched else "single"
        kept = {key for key, one in named.items() if one.default is not None and one.default is not one.empty}
        verls = (*VERLS, *(PLURAL[key] for key in VERLS))
        offered = {key: getter for key, getter in OFFERED[self.form].items() if key in verls or key not in kept}
        # `**kwargs` that go on to another function must catch nothing that verl does not pass.
        caught = offered.keys() - set(OF_THE_RUN) if self.form == "trl" else verls
        self._getters = {key: offered[key] for key in offered if key in named or (self._takes_any and key in caught)}
        self.kwargs = {key: value for key, value in kwargs.items() if self._takes_any or key in named}
        for_the_judge = (JUDGE_ADDRESS, JUDGE_TOKENIZER) if judge_tokenizer else ()
        calls_the_judge = bool(judge_tokenizer) and (JUDGE_ADDRESS in named or self._takes_any)
        if judge_tokenizer and (JUDGE_TOKENIZER in named or self._takes_any):
            self.kwargs[JUDGE_TOKENIZER] = judge_tokenizer()
        others = {key: one.default for key, one in named.items() if key not in (*offered, *kwargs, *for_the_judge)}
        self._columns = [
            key for key, default in others.items() if default is None or default is inspect.Parameter.empty
        ]
        self._kept = tuple(key for key in others if key not in self._columns)
        truth = "ground_truths" if self.form == "batch" else "ground_truth"
        takes_truth = truth in named and truth not in kwargs and self.form != "trl"
        required = tuple(key for key in self._columns if others[key] is not None)
        of_the_run = tuple(key for key in OF_THE_RUN if key in self._getters and key not in kwargs)
        columns = tuple(self._columns)
        self.wants = Wants(name, self.form, takes_truth, required, self._kept, columns, of_the_run, calls_the_judge)

    def of(self, requests: list[RewardRequest]) -> dict[str, Any]:
        """The keyword arguments of one call."""
        values = {name: list(map(getter, requests)) for name, getter in self._getters.items()}
        columns = list(self._columns)
        if self.form == "trl" and self._takes_any:
            present = dict.fromkeys(name for request in requests for name in request.columns)
            columns += [name for name in present if name not in (*values, *self._kept, "prompt")]
        for name in columns:
            found = [find_column(request.columns, request.extra_info, name) for request in requests]
            is_optional = name in self._columns and name not in self.wants.required_columns
            if not is_optional or any(value is not None for value in found):
                values[name] = found
        if self.form == "single":
            values = {name: value for name, (value,) in values.items()}
        judge = {JUDGE_ADDRESS: requests[0].judge_address} if self.wants.calls_the_judge else {}
        return values | judge | self.kwargs
