"""`diptych generate`: turns the arguments into requests, and checks them all before the model loads."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from diptych.cli import outputs, record
from diptych.cli.flags import ModelFlag, ScriptFlags, checked_options, given_values, one_model, with_flags
from diptych.cli.help import INPUT_OUTPUT
from diptych.cli.prompt_files import SUFFIXES, PromptEntry, image_parts, read_prompts
from diptych.cli.runner import Task, run_follower, run_tasks
from diptych.config import resolve
from diptych.config.dialects import vllm_omni_flags
from diptych.config.options import APPROXIMATION_OPTIONS, Options
from diptych.config.torchrun import is_follower
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged
from diptych.utils.images import open_image

log = logging.getLogger("diptych")

Modality = Literal["text2img", "img2img", "img2text", "text2text"]

_DECODING_FIELDS = ("max_new_tokens", *fields_tagged(Tag.SAMPLING))
_PORTABLE_FIELDS = ("seed", *fields_tagged(Tag.INPUT, Tag.SIZE))  # they mean the same in every family


@with_flags(Options)
@with_flags(ScriptFlags)
@with_flags(Request, skip=fields_tagged(Tag.NO_FLAG))
def generate(
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Prompts, or .txt or .jsonl files of prompts.")
    ] = None,
    model: ModelFlag = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An input image to edit or ask about; repeat for more.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="A .png, .jpg, .webp or .txt file, or a folder/. By default output.png."),
    ] = None,
    modality: Annotated[
        Modality | None,
        typer.Option(
            help="The task. By default an image is generated, or text if the output is a .txt file.",
            rich_help_panel=INPUT_OUTPUT,
        ),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A prompt, even if a file has that name.", rich_help_panel=INPUT_OUTPUT),
    ] = None,
    literal: Annotated[bool, typer.Option("--prompts", hidden=True)] = False,  # all arguments are then prompts
    prompts_file_underscored: Annotated[Path | None, typer.Option("--prompts_file", hidden=True)] = None,
    prompts_file: Annotated[
        Path | None,
        typer.Option(
            "--prompts-file",
            "-f",
            help="A file with one prompt a line, or with JSON Lines of request fields; - is standard input.",
            rich_help_panel=INPUT_OUTPUT,
        ),
    ] = None,
    repaint: Annotated[
        Path | None,
        typer.Option(
            help="Generate an image again from the settings recorded in its PNG. Other flags override them.",
            rich_help_panel=INPUT_OUTPUT,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each result.")] = False,
    **flags: Any,
) -> None:
    """Generate or edit images, or answer in text.

    Example: diptych generate "a blue square left of a green triangle"
    """
    arguments = prompts or []
    image = image or []
    script = given_values(ScriptFlags, flags)
    fields = given_values(Request, flags)
    options = vllm_omni_flags.engine_options(script, given_values(Options, flags))
    model = one_model(model, script.get("model_path"))
    if image and prompt and not literal and all(_is_image_file(argument) for argument in arguments):  # --image A B
        image, arguments = [*image, *map(Path, arguments)], []
    if literal:
        prompt, arguments = [*arguments, *(prompt or [])], []
        if output and not Path(output).suffix:  # vLLM-Omni's script with --prompts always takes a folder
            output += os.sep
    entries = _prompt_entries(arguments, prompt or [], prompts_file or prompts_file_underscored)
    if (repeats := script.get("num_prompts", 1)) < 1:
        raise InputError(f"--num-prompts is {repeats}, but it should be at least 1.")
    if image := image + vllm_omni_flags.image_paths(script):
        fields["images"] = image
    if modality or Path(output or "").suffix.lower() in outputs.TEXT_SUFFIXES:
        fields["output"] = "image" if modality and modality.endswith("img") else "text"
    elif list(resolve(options).settings) == ["ar"]:
        fields["output"] = "text"
    fields = vllm_omni_flags.request_fields(fields)
    if repaint:
        if entries:
            raise InputError("--repaint takes its prompt from the PNG; leave out either it or the prompts.")
        fields, options, model = _merge_with_record(repaint, fields, options, model)
    if not entries and not fields.keys() & {"prompt", "messages"}:
        raise InputError('Give a prompt, as in: diptych generate "a red circle"')

    options = checked_options(options)
    if is_follower():
        run_follower(model, options)
        return
    entries = (entries or [PromptEntry("", {})]) * repeats
    if len(entries) == 1 and entries[0].origin == "Prompt 1":
        entries = [entries[0]._replace(origin="")]  # messages need not say which prompt they are about
    checked_images: set[Any] = set()
    requests = [_make_request(entry.origin, fields, entry.fields, modality, checked_images) for entry in entries]
    output_files = outputs.choose_output_files(output, requests)
    if any(path.suffix.lower() in (".jpg", ".jpeg", ".webp") for files in output_files for path, _ in files):
        log.warning("Only a PNG records its prompt, seed and settings; --json prints them.")
    tasks = [
        Task(entry.origin, request, files)
        for entry, request, files in zip(entries, requests, output_files, strict=True)
    ]
    if not run_tasks(tasks, model, options, as_json):
        raise typer.Exit(1)


def _is_image_file(argument: str) -> bool:
    return os.path.isfile(argument) and Path(argument).suffix.lower() not in ("", *SUFFIXES)


def _prompt_entries(arguments: list[str], prompts: list[str], file: Path | None) -> list[PromptEntry]:
    """Return the prompts of the arguments, of `--prompt` and of `--prompts-file`, in that order.

    An argument that names a file, or looks as if it was meant to, is not taken as a prompt.
    """
    entries = []
    for number, text in enumerate([*arguments, *prompts], 1):
        suffix = Path(text).suffix.lower()
        names_a_file = bool(suffix) and os.path.isfile(text)
        looks_like_a_file = suffix in (*SUFFIXES, *outputs.IMAGE_FORMATS) and " " not in text
        if number > len(arguments) or not (names_a_file or looks_like_a_file or text == "-"):
            entries.append(PromptEntry(f"Prompt {number}", {"prompt": text}))
        elif suffix in SUFFIXES or text == "-":
            entries += read_prompts(Path(text))
        else:
            raise InputError(
                f"{text} names a file. Pass an image with --image, or this text as a prompt with --prompt."
            )
    return entries + (read_prompts(file) if file else [])


def _merge_with_record(
    path: Path, fields: dict[str, Any], options: dict[str, Any], model: str | None
) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    """Return the request fields, options and model for `--repaint`: those in the PNG, overridden by the flags.

    Recorded values that the flags make obsolete are dropped, such as the reasoning if a new one is asked for.
    """
    old_fields, old_options = record.read_record(path)
    old_model, old_family = old_options.pop("model", None), old_options.pop("family")
    if model:
        kept = {"device", "dtype", "quantization"}
        family, brings_own_format = _inspect_model(
            model,
            {name: old_options[name] for name in kept & old_options.keys()} | options,
            old_options.get("quantization"),
        )
        if family != old_family:
            log.warning("%s is not of the family %s, so only the input, size and seed are kept.", model, old_family)
            old_fields = {name: value for name, value in old_fields.items() if name in _PORTABLE_FIELDS}
        else:
            kept |= {*APPROXIMATION_OPTIONS, "ignored_layers"}
        if brings_own_format:
            kept -= {"quantization", "ignored_layers"}
        old_options = {name: value for name, value in old_options.items() if name in kept}
    if "weights" in options:
        old_options.pop("quantization", None)
    if options.get("cache_backend") not in (None, old_options.get("cache_backend")):
        old_options.pop("cache_config", None)
    outdated = "prior_token_ids" in old_fields and fields.keys() & {"images", *fields_tagged(Tag.SIZE)}
    if outdated or fields.keys() & {"bot_task", *_DECODING_FIELDS}:  # the AR phase must run again
        old_fields |= {"reasoning": None, "prior_token_ids": None}
    else:
        old_fields |= dict.fromkeys(_DECODING_FIELDS)
    if "aspect_ratio" in fields:
        old_fields |= {"height": None, "width": None}
    if "system_prompt" in fields:
        old_fields["use_system_prompt"] = None
    return old_fields | fields, old_options | options, model or old_model


def _inspect_model(model: str, options: dict[str, Any], quantization: str | None) -> tuple[str, bool]:
    """Return a model's family, and whether its checkpoint is quantized in a way that rules out `quantization`."""
    from diptych.models import open_family
    from diptych.quant import runs_from
    from diptych.runtime.model import build_on_meta

    checkpoint, build = open_family(model, checked := resolve(options).stages[-1].options)
    declared = None if checked.load_format == "dummy" else checkpoint.declared_quantization()
    stored = declared and (declared.quantization or declared.tool)
    return build_on_meta(build).capabilities.family, bool(stored and not runs_from(quantization, stored))


def _make_request(
    origin: str, flags: dict[str, Any], entry_fields: dict[str, Any], modality: str | None, checked_images: set[Any]
) -> Request:
    """Return a valid request. An entry's fields override the flags, and its size replaces theirs in either form.

    `checked_images` collects the input images that are known to open, so that each is decoded once.
    """
    if entry_fields.keys() & {"height", "width"}:
        flags = flags | {"aspect_ratio": None}
    elif "aspect_ratio" in entry_fields:
        flags = flags | {"height": None, "width": None}
    try:
        request = Request.model_validate(flags | entry_fields)
        sources = [*(part["image"] for part in image_parts(list(request.messages or ()))), *request.images]
        if modality and modality.startswith("img") != bool(sources):
            raise InputError(f"--modality {modality} {'takes no image' if sources else 'needs an --image'}.")
        for number, source in enumerate(sources, 1):
            if source not in checked_images:  # a bad file is found now, not after minutes of loading
                open_image(source, number, warn=lambda warning: None)
                checked_images.add(source)
    except InputError as error:
        raise InputError(f"{origin}: {error}" if origin else str(error)) from None
    return request
