"""Flags made from the fields of `Request` and `Options`, so that the two cannot drift apart.

Other spellings, and vLLM-Omni's names, are hidden flags beside them.
"""

import inspect
import json
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
from pydantic import BaseModel

from diptych.cli import vllm_omni_flags as theirs
from diptych.config import resolve
from diptych.config.torchrun import find_launch
from diptych.errors import InputError

Command = Callable[..., None]

_NOT_STACKED = ("lora", "lora_path")  # of other flags the last counts, but whoever repeats these expects all to


class Flag(NamedTuple):
    parameter: str  # the command's
    name: str  # what its value is passed on as
    spellings: list[str]
    kind: Any
    help: str | None = None
    hidden: bool = True


def _plain(annotation: Any) -> Any:
    """Without None and without validators."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, Annotated):
        return _plain(typing.get_args(annotation)[0])
    return annotation


def _form(kind: Any) -> tuple[type, str | None]:
    """The type that Typer reads, and what --help calls the value."""
    if kind in (bool, int, float, str):
        return kind, None
    if (origin := typing.get_origin(kind)) is Literal:
        return type(typing.get_args(kind)[0]), "|".join(map(str, typing.get_args(kind)))
    return str, "PATH" if kind is Path else "LIST" if origin in (tuple, list) else "JSON"


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))


def _flags(model: type[BaseModel]) -> Iterator[Flag]:
    kinds = {name: _plain(field.annotation) for name, field in model.model_fields.items()}
    for name, field in model.model_fields.items():
        shown, *others = _spellings(name)
        yield Flag(name, name, [shown], kinds[name], field.description, hidden=False)
        if others := others + theirs.SHORT.get(name, []):
            yield Flag(f"{model.__name__}__{name}", name, others, kinds[name])
    for name, kind in theirs.NAMES.get(model, {}).items():
        if name not in kinds:
            yield Flag(f"{model.__name__}__{name}", name, _spellings(name) + theirs.SHORT.get(name, []), kind)


def _parameter(flag: Flag) -> inspect.Parameter:
    (kind, metavar), names = _form(flag.kind), flag.spellings
    if kind is bool:
        names = [f"{name}/--no-{name[2:]}" if name.startswith("--") else name for name in names]
        names += [f" /--no_{flag.name}"] * flag.hidden
    option = typer.Option(*names, help=flag.help, metavar=metavar, show_default=False, hidden=flag.hidden)
    kind = list[str] if flag.name in _NOT_STACKED else kind
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(flag.parameter, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_flags(model: type[BaseModel], skip: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` a flag for each field, but for names that it has. One left out is None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*skip, *(parameter.name.rpartition("__")[2] for parameter in parameters)}
        parameters += [_parameter(flag) for flag in _flags(model) if flag.name not in taken]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `model` that the user really gave, and vLLM-Omni's names that belong with them."""
    values: dict[str, Any] = {}
    for flag in _flags(model):
        if (text := flags.get(flag.parameter)) is not None:
            value = _read(flag, text)
            if values.setdefault(flag.name, value) is not value and values[flag.name] != value:
                raise InputError(f"{_spellings(flag.name)[0]} is given twice, in two spellings; keep one.")
    return values


def _read(flag: Flag, text: Any) -> Any:
    if flag.name in _NOT_STACKED:
        if len(set(text)) > 1:
            raise InputError(f"{flag.spellings[0]} is given {len(text)} times, but a request takes one adapter.")
        return text[0]
    form = _form(flag.kind)[1]
    if form == "LIST" and not text.lstrip().startswith("["):
        return text.replace(",", " ").split()
    try:
        return json.loads(text) if form in ("JSON", "LIST") else text
    except ValueError as error:
        raise InputError(f"{_spellings(flag.name)[0]} should be JSON: {error}") from None


ModelArgument = Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")]
ModelFlag = Annotated[
    str | None, typer.Option("--model", "-m", help="A folder or a hub id. By default the built-in demonstration model.")
]


def one_model(argument: str | None, flag: str | None) -> str | None:
    if argument and flag and argument != flag:
        raise InputError(f"Two models are named, {argument} and {flag}; keep one.")
    return argument or flag


def for_launch(options: dict[str, Any]) -> dict[str, Any]:
    """Checked. Under a launcher and without a layout, one is chosen for all its processes."""
    first, *others = (stage.options for stage in resolve(options).stages)
    if not (others or first.parallel or first.data_parallel_size > 1) and (launch := find_launch()):
        if options.keys() & {"gpus", "num_gpus"}:
            raise InputError(f"--gpus is 1, but the launcher started {launch.ranks} processes; run without it.")
        return options | {"gpus": launch.ranks}
    return options
