"""Puts requests, events and options into the structs of `messages`, and takes them out again.

A request is parsed once, in the caller's process, against a model without storage. The workers get its program as data,
in which each puts its own model's parts in place of the caller's.
"""

import dataclasses
import hashlib
import secrets
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from diptych.config.options import Options
from diptych.engine.commands import CommandCall, CommandReply, EngineCommand
from diptych.engine.executor import messages
from diptych.engine.executor.inputs import ParsedRequest, parse_request, with_lazy_images
from diptych.engine.executor.messages import Accepted, ErrorData, PackedRequest, decode, encode, printable, to_plain
from diptych.errors import DiptychError
from diptych.models.common.request_parser import as_tensor
from diptych.request import Request, ScriptedRequest, Tag, fields_tagged, input_images, with_images
from diptych.result import Event, Result
from diptych.runtime.kv_transfer import HandoffMetadata, TransferDone
from diptych.runtime.lora_manager import check_lora, loras_for_workers
from diptych.runtime.model import Model
from diptych.utils.images import open_mask

WorkerEvent = Event | DiptychError | Accepted | HandoffMetadata | TransferDone | CommandReply
"""Anything that a worker reports about one request or command."""

_PUBLIC_EVENTS = {kind.__name__: kind for kind in typing.get_args(Event)}


def prepare_for_workers(model: Model, request: Request) -> PackedRequest:
    """Parse a request, so that the caller gets the errors, and pack it with its program."""
    seed = secrets.randbits(32) if request.seed is None else request.seed
    parsed = parse_request(model, request.model_copy(update={"seed": seed}))
    if type(parsed.program) is not _program_class(model) or not dataclasses.is_dataclass(parsed.program):
        raise DiptychError(
            f"{model.family.name}'s program cannot be sent to a worker process. Make it a dataclass, and name exactly "
            f"that class as the return type of {type(model).__name__}.program."
        )
    check_lora(model, request)
    opened = read_inputs(parsed.request)
    fields = pack_request(opened.model_copy(update={"seed": request.seed}))  # torchrun's processes draw other seeds

    shared = [*_shared_objects(model, parsed.request).items(), *_shared_objects(model, opened).items()]
    program = to_plain(parsed.program, "The program", references={id(value): name for name, value in shared})
    return PackedRequest(
        fields=msgspec.Raw(fields),
        program=msgspec.Raw(encode(program)),
        fingerprint=hashlib.sha256(fields).digest(),
        seed=seed,
        priority=request.priority,
        output=request.output,
        warnings=parsed.warnings,
    )


def unpack_parsed(model: Model, packed: PackedRequest) -> ParsedRequest:
    """Return a packed request with a program that runs on `model`."""
    request = unpack_request(packed.fields).model_copy(update={"seed": packed.seed})
    fields: object = decode(packed.program, Any, _shared_objects(model, request))
    return ParsedRequest(request, msgspec.convert(fields, _program_class(model)), packed.warnings)


def _program_class(model: Model) -> Any:
    """Return the class of a model's programs. It comes from the code, so that no message can choose a class."""
    return typing.get_type_hints(model.program).get("return")


def _shared_objects(model: Model, request: Request) -> dict[str, object]:
    """Return, by names that are the same in every process, the objects that a program refers to and does not own."""
    shared: dict[str, object] = {"model": model, "request": request}
    shared |= {f"networks.{name}": network for name, network in model.networks.named_children()}
    shared |= {f"model.{name}": value for name, value in vars(model).items()}
    shared |= {f"request.{name}": value for name, value in request}
    return shared | {f"image {number}": image for number, image in enumerate(input_images(request))}


def read_inputs(request: Request) -> Request:
    """Return the request with its images decoded, since workers may not see the files. Its program has any warnings."""
    request = with_lazy_images(request)
    fields = with_images(dict(request), lambda image: image.open(lambda warning: None))
    for name in fields_tagged(Tag.IMAGE):
        if (image := fields.get(name)) is not None:
            fields[name] = open_mask(image) if name == "mask" else image.open(lambda warning: None)
    for name in fields_tagged(Tag.TENSOR):
        if fields.get(name) is not None:
            fields[name] = as_tensor(fields[name], name)
    if request.lora:
        fields["lora"] = loras_for_workers(request)
    return request.model_validate(fields)


def pack_request(request: Request) -> bytes:
    """Encode the fields of a request that `read_inputs` returned. Raise `InputError` if one cannot be sent."""
    return encode(plain_dict(dict(request)))


def unpack_request(data: bytes | msgspec.Raw) -> Request:
    fields: dict[str, Any] = decode(data, dict[str, Any])
    return (ScriptedRequest if "script" in fields else Request).model_validate(fields)


def pack_submission(request_id: int, program: PackedRequest | CommandCall) -> messages.Command:
    """Return the message that starts a request or a command. Raise `InputError` if a command cannot be sent."""
    if isinstance(program, PackedRequest):
        return messages.Submit(request_id, program)
    fields = msgspec.Raw(encode(to_plain(program.command, "The command")))
    return messages.RunCommand(request_id, program.kind, fields, program.step)


def unpack_command(message: messages.RunCommand) -> CommandCall:
    kinds = {kind.__name__: kind for kind in EngineCommand.__subclasses__()}
    fields: object = decode(message.fields, Any)
    return CommandCall(None if fields is None else msgspec.convert(fields, kinds[message.kind]), message.step)


def pack_options(options: Options) -> dict[str, Any]:
    """Return the options that were set. Raise `InputError` if one cannot be sent."""
    return plain_dict(options.model_dump(exclude_unset=True))


def pack_event(event: WorkerEvent) -> messages.EventData:
    if isinstance(event, DiptychError):
        return ErrorData.of(event)
    if not isinstance(event, Event):
        return event
    if isinstance(event, Result):
        event = dataclasses.replace(event, warnings=[printable(text) for text in event.warnings])
    public = {name: value for name, value in vars(event).items() if not name.startswith("_")}
    return messages.PublicEvent(type(event).__name__, plain_dict(public))


def unpack_event(data: messages.EventData) -> WorkerEvent:
    if isinstance(data, messages.PublicEvent):
        return _PUBLIC_EVENTS[data.kind](**data.fields)
    return data.to_error() if isinstance(data, ErrorData) else data


def plain_dict(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return free-form values as `to_plain` does, under the names by which an error calls them."""
    return {name: to_plain(value, name) for name, value in values.items()}
