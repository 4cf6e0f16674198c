"""`diptych generate`: from arguments to requests, all checked before the model loads."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from diptych.cli import outputs, record, vllm_omni_flags
from diptych.cli.flags import ModelFlag, for_launch, given, one_model, with_flags
from diptych.cli.prompt_files import SUFFIXES, PromptEntry, image_parts, read_prompts
from diptych.cli.running import Task, follow, run_tasks
from diptych.config import resolve
from diptych.config.options import LOSSY, Options
from diptych.config.torchrun import is_follower
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged
from diptych.utils.images import open_image

log = logging.getLogger("diptych")

Modality = Literal["text2img", "img2img", "img2text", "text2text"]

_DECODING_FIELDS = ("max_new_tokens", *fields_tagged(Tag.SAMPLING))
_PORTABLE_FIELDS = ("seed", *fields_tagged(Tag.INPUT, Tag.SIZE))  # they mean the same in every family


@with_flags(Options)
@with_flags(vllm_omni_flags.Script)
@with_flags(Request, skip=fields_tagged(Tag.NO_FLAG))
def generate(
    prompts: Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="Prompts, or files of them.")] = None,
    model: ModelFlag = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A photo to edit or ask about; repeat for more.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A .png, .jpg, .webp or .txt file, or a folder/.")
    ] = None,
    modality: Annotated[
        Modality | None, typer.Option(help="By default it paints, or answers if the output is a .txt file.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A prompt, even if a file has that name.")
    ] = None,
    literal: Annotated[bool, typer.Option("--prompts", hidden=True)] = False,  # the arguments after it are prompts
    prompts_file_too: Annotated[Path | None, typer.Option("--prompts_file", hidden=True)] = None,
    prompts_file: Annotated[
        Path | None, typer.Option("--prompts-file", "-f", help="A prompt a line, or JSON Lines; - is standard input.")
    ] = None,
    repaint: Annotated[Path | None, typer.Option(help="Paint a PNG of ours again; other flags change it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each result.")] = False,
    **flags: Any,
) -> None:
    """Paint, edit or answer."""
    script, arguments, image = given(vllm_omni_flags.Script, flags), prompts or [], image or []
    fields, options = given(Request, flags), vllm_omni_flags.engine_options(script, given(Options, flags))
    model = one_model(model, script.get("model_path"))
    if image and prompt and not literal and all(_is_photo(argument) for argument in arguments):  # --image A B
        image, arguments = [*image, *map(Path, arguments)], []
    if literal:
        prompt, arguments = [*arguments, *(prompt or [])], []
        if output and not Path(output).suffix:  # the script with this flag always takes a folder
            output += os.sep
    entries = _entries(arguments, prompt or [], prompts_file or prompts_file_too)
    if (repeats := script.get("num_prompts", 1)) < 1:
        raise InputError(f"--num-prompts is {repeats}, but it should be at least 1.")
    if image := image + vllm_omni_flags.photos(script):
        fields["images"] = image
    if modality or Path(output or "").suffix.lower() in outputs.TEXT_SUFFIXES:
        fields["output"] = "image" if modality and modality.endswith("img") else "text"
    elif list(resolve(options).settings) == ["ar"]:
        fields["output"] = "text"
    fields = vllm_omni_flags.request_fields(fields)
    if repaint:
        if entries:
            raise InputError("--repaint takes its prompt from the picture; leave out either it or the prompts.")
        fields, options, model = _with_record(repaint, fields, options, model)
    if not entries and not fields.keys() & {"prompt", "messages"}:
        raise InputError('Give a prompt, as in: diptych generate "a red circle"')

    options = for_launch(options)
    if is_follower():
        follow(model, options)
        return
    entries = (entries or [PromptEntry("", {})]) * repeats
    origins = ["" if len(entries) == 1 and entry.origin == "Prompt 1" else entry.origin for entry in entries]
    opened: set[Any] = set()
    requests = [_request(o, fields, entry.fields, modality, opened) for o, entry in zip(origins, entries, strict=True)]
    targets = outputs.plan_targets(output, requests)
    if any(path.suffix.lower() in (".jpg", ".jpeg", ".webp") for group in targets for path, _ in group):
        log.warning("Only a PNG records its prompt, seed and settings; --json prints them.")
    if not run_tasks([Task(*parts) for parts in zip(origins, requests, targets, strict=True)], model, options, as_json):
        raise typer.Exit(1)


def _is_photo(argument: str) -> bool:
    return os.path.isfile(argument) and Path(argument).suffix.lower() not in ("", *SUFFIXES)


def _entries(arguments: list[str], prompts: list[str], file: Path | None) -> list[PromptEntry]:
    """An argument that names a file, or looks as if it was meant to, is hardly a prompt."""
    entries = []
    for number, text in enumerate([*arguments, *prompts], 1):
        suffix = Path(text).suffix.lower()
        named = (os.path.isfile(text) and suffix) or (suffix in (*SUFFIXES, *outputs.IMAGE_FORMATS) and " " not in text)
        if number > len(arguments) or not (named or text == "-"):
            entries.append(PromptEntry(f"Prompt {number}", {"prompt": text}))
        elif suffix in SUFFIXES or text == "-":
            entries += read_prompts(Path(text))
        else:
            raise InputError(f"{text} names a file. Pass a photo with --image, or this very text with --prompt.")
    return entries + (read_prompts(file) if file else [])


def _with_record(
    path: Path, fields: dict[str, Any], options: dict[str, Any], model: str | None
) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    old_fields, old_options = record.recall(path)
    old_model, old_family = old_options.pop("model", None), old_options.pop("family")
    if model:
        kept = {"device", "dtype", "quantization"}
        family, is_quantized = _look_at(
            model, {name: old_options[name] for name in kept & old_options.keys()} | options
        )
        if family != old_family:
            log.warning("%s is not of the family %s, so only the input, size and seed are kept.", model, old_family)
            old_fields = {name: value for name, value in old_fields.items() if name in _PORTABLE_FIELDS}
        else:
            kept |= set(LOSSY)
        if is_quantized and old_options.get("quantization") == "none":
            kept.remove("quantization")
        old_options = {name: value for name, value in old_options.items() if name in kept}
    if options.get("cache_backend") not in (None, old_options.get("cache_backend")):
        old_options.pop("cache_config", None)
    outdated = "prior_token_ids" in old_fields and fields.keys() & {"images", *fields_tagged(Tag.SIZE)}
    if outdated or fields.keys() & {"bot_task", *_DECODING_FIELDS}:  # a wish for a new AR phase
        old_fields |= {"reasoning": None, "prior_token_ids": None}
    else:
        old_fields |= dict.fromkeys(_DECODING_FIELDS)
    if "aspect_ratio" in fields:
        old_fields |= {"height": None, "width": None}
    if "system_prompt" in fields:
        old_fields["use_system_prompt"] = None
    return old_fields | fields, old_options | options, model or old_model


def _look_at(model: str, options: dict[str, Any]) -> tuple[str, bool]:
    """Return a model's family, and whether its checkpoint is quantized."""
    from diptych.models import open_family
    from diptych.runtime.model import build_on_meta

    checkpoint, build = open_family(model, checked := resolve(options).stages[-1].options)
    return build_on_meta(build).capabilities.family, checked.load_format != "dummy" and bool(
        checkpoint.declared_quantization()
    )


def _request(
    origin: str, flags: dict[str, Any], own: dict[str, Any], modality: str | None, opened: set[Any]
) -> Request:
    """A line of a file beats the flags, and its size replaces theirs whichever way each is given."""
    if own.keys() & {"height", "width"}:
        flags = flags | {"aspect_ratio": None}
    elif "aspect_ratio" in own:
        flags = flags | {"height": None, "width": None}
    try:
        request = Request.model_validate(flags | own)
        sources = [*(part["image"] for part in image_parts(list(request.messages or ()))), *request.images]
        if modality and modality.startswith("img") != bool(sources):
            raise InputError(f"--modality {modality} {'takes no image' if sources else 'needs an --image'}.")
        for number, source in enumerate(sources, 1):
            if source not in opened:  # a bad file is found now, not after minutes of loading
                open_image(source, number, warn=lambda warning: None)
                opened.add(source)
    except InputError as error:
        raise InputError(f"{origin}: {error}" if origin else str(error)) from None
    return request
