"""Pydantic's checks, reported in our words."""

import difflib
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from diptych.errors import InputError


def suggest(name: str, known: Iterable[str]) -> str:
    """The nearest known name, or all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(name, names, n=1)
    return f"did you mean {near[0]!r}?" if near else f"the choices are {', '.join(names)}"


def describe(error: ValidationError, known: Iterable[str] = ()) -> str:
    problems = []
    for problem in error.errors()[:4]:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            problems.append(f"{name!r} is unknown; {suggest(name, known)}")
        elif problem["type"] == "missing":
            problems.append(f"{name} is missing")
        else:
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            problems.append(f"{name} is {reprlib.repr(problem['input'])}, but {reason}" if name else reason)
    return "; ".join(problems)


class Checked(BaseModel):
    """Immutable values from a user. None means the default; unknown names, NaN and infinity raise `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="wrap")
    @classmethod
    def _report(cls, values: Any, handler: Callable[[Any], Self]) -> Self:
        if isinstance(values, dict):
            values = {
                name: value for name, value in values.items() if value is not None or name not in cls.model_fields
            }
        try:
            return handler(values)
        except ValidationError as error:
            raise InputError(f"Invalid {cls.__name__.lower()}: {describe(error, cls.model_fields)}") from None
