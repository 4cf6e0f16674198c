"""Validates user input with pydantic, and reports problems as `InputError`s in plain words."""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from diptych.errors import InputError

_MAX_PROBLEMS = 4
_MAX_CHOICES = 16
_NEAR = 0.75  # difflib's similarity; two swapped letters out of four still reach it
_REASONS = {  # for pydantic's types of error whose own words are about Python's classes
    "path_type": "it should be a path",
    **dict.fromkeys(("tuple_type", "sequence_str", "is_instance_of"), "it should be a list"),
}


def suggest(name: str, known: Iterable[str], listed_in: str | None = None) -> str:
    """Return a hint for a misspelled name: a known name that is near, or else all of them.

    If there are many, and the route `listed_in` shows them, the hint points there instead.
    """
    names = sorted(known)
    if near := nearest(name, names):
        return f"did you mean {near!r}?"
    if listed_in and len(names) > _MAX_CHOICES:
        return f"the names are listed in {listed_in}"
    return f"the choices are {', '.join(names)}"


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is probably a misspelling of, or None."""
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=_NEAR)), None)


def should_be(description: str) -> WrapValidator:
    """Return a validator for a union type that complains once. Pydantic would complain for each of its members."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it should be {description}") from None

    return WrapValidator(validate)


class Problem(NamedTuple):
    """One reason why validation failed."""

    path: tuple[str, ...]  # the field, and then keys or indices within it; empty if several fields are concerned
    complaint: str  # follows the path in a message, as in "is missing"
    unknown: bool = False  # whether the path names no field

    def describe(self, spellings: Mapping[str, str]) -> str:
        if not self.path:
            return self.complaint
        field, *inner = self.path
        name = ".".join([spellings.get(field, field), *inner])
        return f"{name!r} {self.complaint}" if self.unknown else f"{name} {self.complaint}"


class InvalidFieldsError(InputError):
    """A `Checked` model has refused its values. A caller that knows where they came from can reword the error."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = problems

    def details(self, spellings: Mapping[str, str] | None = None) -> str:
        """Return the problems without a heading. `spellings` maps fields to the names that the user wrote for them."""
        return _join(self.problems, spellings or {})


def describe(error: ValidationError) -> str:
    """Return the first few problems of a pydantic error in plain words."""
    return _join(_problems(error, known=()), {})


def _join(problems: Sequence[Problem], spellings: Mapping[str, str]) -> str:
    return "; ".join(problem.describe(spellings) for problem in problems)


def _problems(error: ValidationError, known: Iterable[str]) -> list[Problem]:
    problems = []
    for detail in error.errors()[:_MAX_PROBLEMS]:
        path = tuple(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            problems.append(Problem(path, f"is unknown; {suggest('.'.join(path), known)}", unknown=True))
        elif detail["type"] == "missing":
            problems.append(Problem(path, "is missing"))
        else:
            if detail["type"] == "value_error":  # raised by a validator of ours
                reason = str(detail["ctx"]["error"])
            else:
                reason = _REASONS.get(detail["type"], detail["msg"].replace("Input should", "it should"))
            problems.append(Problem(path, f"is {reprlib.repr(detail['input'])}, but {reason}" if path else reason))
    return problems


class Checked(BaseModel):
    """The base of immutable models that hold a user's values.

    None means a field's default. Unknown names, NaN, infinity and other bad values raise `InvalidFieldsError`.
    """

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
            problems = _problems(error, cls.model_fields)
            raise InvalidFieldsError(f"Invalid {cls.__name__.lower()}: {_join(problems, {})}", problems) from None
