"""What the schema is written in."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, protected_namespaces=(), allow_inf_nan=False, coerce_numbers_to_str=True
    )


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def follows(other_key: str, default: Any, description: str) -> Any:
    """A key that takes the value of `other_key` unless it is set. The loader does the following."""
    return Field(default, description=description, json_schema_extra={"follows": other_key})
