"""`diptych generate`: turns the arguments into requests, and checks them all before the model loads."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from diptych.cli.arguments.flags import ModelFlag, ScriptFlags, checked_options, given_values, one_model, with_flags
from diptych.cli.arguments.help import BATCH_RUNS, INPUT_OUTPUT
from diptych.cli.prompts.prompt_files import SUFFIXES, files_in_folder, read_prompts, read_whole_prompt
from diptych.cli.prompts.rows import PromptEntry
from diptych.cli.runs import remote
from diptych.cli.runs.record import merge_with_record
from diptych.cli.runs.runner import run_follower, run_tasks
from diptych.cli.runs.tasks import RunSettings, plan_tasks
from diptych.config import preview
from diptych.config.dialects import vllm_omni_flags
from diptych.config.options import Options
from diptych.config.torchrun import is_follower
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged
from diptych.utils.image_files import IMAGE_FORMATS
from diptych.utils.output_names import TEXT_SUFFIXES

Modality = Literal["text2img", "img2img", "img2text", "text2text"]

_io_option = functools.partial(typer.Option, rich_help_panel=INPUT_OUTPUT)
_batch_option = functools.partial(typer.Option, rich_help_panel=BATCH_RUNS)


@with_flags(Options)
@with_flags(ScriptFlags)
@with_flags(Request, skip=fields_tagged(Tag.NO_FLAG))
def generate(
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Prompts, or .txt, .jsonl, .csv or .tsv files of prompts."),
    ] = None,
    model: ModelFlag = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="Send the run to a running `diptych serve`, instead of loading the model."
        ),
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An input image to edit or ask about; repeat for more.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            help="A .png, .jpg, .webp or .txt file, a folder/, or a template such as 'out/{index}_{sample}.png'. "
            "By default output.png.",
        ),
    ] = None,
    modality: Annotated[
        Modality | None,
        _io_option(help="The task. By default an image is generated, or text if the output is a .txt file."),
    ] = None,
    prompt: Annotated[
        list[str] | None, _io_option(metavar="TEXT", help="A prompt, even if a file has that name.")
    ] = None,
    literal: Annotated[bool, typer.Option("--prompts", hidden=True)] = False,  # all arguments are then prompts
    prompts_file: Annotated[
        Path | None,
        _io_option(
            "--prompts-file",
            "-f",
            help="A file with one prompt a line, JSON or a table; - is standard input. "
            "Or a folder of .txt files, each of which is one prompt.",
        ),
    ] = None,
    repaint: Annotated[
        Path | None,
        _io_option(help="Generate an image again from the settings recorded in its PNG. Other flags override them."),
    ] = None,
    metadata: Annotated[
        bool, _io_option(help="Record the prompt and the settings in a PNG. Otherwise it is only marked as generated.")
    ] = True,
    api_key: Annotated[
        str | None, _io_option(metavar="KEY", help="The API key for --url. By default it is DIPTYCH_API_KEY.")
    ] = None,
    prompt_column: Annotated[
        str | None, _batch_option(metavar="NAME", help="The column or JSON key that holds the prompts.")
    ] = None,
    image_column: Annotated[
        str | None, _batch_option(metavar="NAME", help="The column or JSON key that names the images to edit.")
    ] = None,
    image_root: Annotated[
        Path | None,
        _batch_option(metavar="FOLDER", help="Where the rows' paths of images start. By default beside the file."),
    ] = None,
    other_key: Annotated[
        list[str] | None,
        _batch_option(
            metavar="NAME",
            help="A column or key of your own, though it is named like a request field; repeat for more.",
        ),
    ] = None,
    resume: Annotated[bool, _batch_option("--resume", help="Skip the rows whose files are already made.")] = False,
    shard: Annotated[
        str | None, _batch_option(metavar="I/N", help="Run every Nth row, from row I. I counts from 0.")
    ] = None,
    keep_going: Annotated[bool, _batch_option("--keep-going", help="Run the good rows even if some are bad.")] = False,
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
    other_inputs = [repaint] if repaint else []

    def read(file: Path) -> list[PromptEntry]:
        if str(file) != "-" and os.path.isdir(os.path.expanduser(file)):
            other_inputs.extend(files := files_in_folder(file))
            return [*map(read_whole_prompt, files)]
        other_inputs.append(Path("/dev/stdin") if str(file) == "-" else file)
        return read_prompts(
            file, prompt_key=prompt_column, other_keys=other_key or (), image_key=image_column, image_root=image_root
        )

    entries = _prompt_entries(arguments, prompt or [], read)
    if prompts_file:
        entries += read(prompts_file)
    if image_column and not any(entry.error or "images" in entry.fields for entry in entries):
        raise InputError("--image-column is for a table or JSON rows, and none is given. Pass an image with --image.")
    if (repeats := script.get("num_prompts", 1)) < 1:
        raise InputError(f"--num-prompts is {repeats}, but it should be at least 1.")
    if image := image + vllm_omni_flags.image_paths(script):
        fields["images"] = image
    if modality or Path(output or "").suffix.lower() in TEXT_SUFFIXES:
        fields["output"] = "image" if modality and modality.endswith("img") else "text"
    elif preview(options).text_only:
        fields["output"] = "text"
    fields = vllm_omni_flags.request_fields(fields)
    if repaint and entries:
        raise InputError("--repaint takes its prompt from the PNG; leave out either it or the prompts.")
    if not repaint and not entries and not fields.keys() & {"prompt", "messages", "prompt_embeds"}:
        raise InputError('Give a prompt, as in: diptych generate "a red circle"')

    client = None
    if url is not None:
        if is_follower():  # under torchrun, rank 0 sends the whole run
            return
        client = remote.connect(url, api_key, model, options)
        if client.card["outputs"] == ["text"]:
            fields.setdefault("output", "text")
        if repaint:
            fields = remote.merge_with_served_record(repaint, fields, client, accepts_model=model is not None)
    else:
        if api_key is not None:
            raise InputError("--api-key is for a server; name one with --url, or leave it out.")
        if repaint:
            fields, options, model = merge_with_record(repaint, fields, options, model)
        options = checked_options(options)
        if is_follower():
            run_follower(model, options)
            return
    entries = (entries or [PromptEntry("", {}, {})]) * repeats
    if len(entries) == 1 and entries[0].origin == "Prompt 1":
        entries = [entries[0]._replace(origin="")]  # messages need not say which prompt they are about
    run = RunSettings(
        fields=fields,
        model=model,
        options=options,
        client=client,
        other_inputs=other_inputs,
        metadata=metadata,
        output=output,
        modality=modality,
        shard=_parse_shard(shard) if shard is not None else None,
        resume=resume,
        keep_going=keep_going,
    )
    if not run_tasks(plan_tasks(entries, run), run, as_json):
        raise typer.Exit(1)


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"--shard is {text!r}, but it should be i/n with i from 0 to n - 1, such as 0/8.")
    return int(found[1]), int(found[2])


def _is_image_file(argument: str) -> bool:
    return os.path.isfile(argument) and Path(argument).suffix.lower() not in ("", *SUFFIXES)


def _prompt_entries(
    arguments: list[str], prompts: list[str], read: Callable[[Path], list[PromptEntry]]
) -> list[PromptEntry]:
    """Return the prompts of the arguments and then those of `--prompt`.

    An argument that names a file or a folder, or looks as if it was meant to, is not taken as a prompt.
    """
    entries = []
    for number, text in enumerate([*arguments, *prompts], 1):
        suffix = Path(text).suffix.lower()
        is_one_word = len(text.split()) == 1
        looks_like_a_path = suffix in (".csv", ".tsv", ".jsonl") or (
            is_one_word and (suffix in (*SUFFIXES, *IMAGE_FORMATS) or text.endswith(("/", os.sep)))
        )
        if number > len(arguments) or not (os.path.exists(text) or looks_like_a_path or text == "-"):
            entries.append(PromptEntry.of_text(f"Prompt {number}", text))
        elif os.path.isdir(text) or text.endswith(("/", os.sep)):
            raise InputError(
                f"{text} names a folder. Pass it with -o, or with -f if it holds prompts, or this text as a prompt "
                "with --prompt."
            )
        elif suffix in SUFFIXES and not os.path.exists(os.path.expanduser(text)):
            raise InputError(f"{text} cannot be read: there is no such file. Pass such a text with --prompt.")
        elif suffix in SUFFIXES or text == "-":
            entries += read(Path(text))
        else:
            raise InputError(
                f"{text} names a file. Pass an image with --image, a file of prompts with -f, or this text as a prompt "
                "with --prompt."
            )
    return entries
