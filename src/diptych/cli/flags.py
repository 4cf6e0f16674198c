"""Flags made from the fields of `Request` and `Options`, so that the two cannot drift apart."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel

from diptych.errors import InputError
from diptych.launcher import find_launch
from diptych.options import Options

Command = Callable[..., None]


def _plain(annotation: Any) -> Any:
    """Without None and without validators."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, Annotated):
        return _plain(typing.get_args(annotation)[0])
    return annotation


def _is_json(annotation: Any) -> bool:
    kind = _plain(annotation)
    return kind not in (bool, int, float, str) and typing.get_origin(kind) is not Literal


def with_flags(model: type[BaseModel], skip: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` a flag for each field. A flag that is left out is None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, field in model.model_fields.items():
            if name in skip:
                continue
            kind, flag, metavar = _plain(field.annotation), name.replace("_", "-"), None
            if typing.get_origin(kind) is Literal:
                kind, metavar = str, "|".join(typing.get_args(kind))
            elif _is_json(kind):
                kind, metavar = str, "JSON"
            names = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
            option = typer.Option(names, help=field.description, metavar=metavar, show_default=False)
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `model` that the user really gave."""
    values = {name: value for name, value in flags.items() if name in model.model_fields and value is not None}
    for name, text in values.items():
        if _is_json(model.model_fields[name].annotation):
            try:
                values[name] = json.loads(text)
            except ValueError as error:
                raise InputError(f"--{name.replace('_', '-')} should be JSON: {error}") from None
    return values


def for_launch(options: dict[str, Any]) -> dict[str, Any]:
    """Checked. Under a launcher and without a layout, one is chosen for all its processes."""
    if not Options(**options).parallel and (launch := find_launch()):
        if "gpus" in options:
            raise InputError(f"--gpus is 1, but the launcher started {launch.ranks} processes; run without it.")
        return options | {"gpus": launch.ranks}
    return options
