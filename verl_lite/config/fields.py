"""What the schema is written in."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Files = Annotated[list[str], ONE_OR_MANY]
NUMBER_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True
    )


@dataclass(frozen=True)
class References:
    """For each key that draws on `${oc.env:...}`: its value with those references left in, and as it was loaded.

    Configs with equal values are equal, wherever the values came from.
    """

    by_key: dict[str, tuple[Any, Any]] = field(default_factory=dict, compare=False, repr=False)


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def follows(other_key: str, default: Any, description: str) -> Any:
    """A key that takes the value of `other_key` unless it is set. The loader does the following."""
    return Field(default, description=description, json_schema_extra={"follows": other_key})
