"""`diptych bench`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from diptych.cli.flags import for_launch, given, with_flags
from diptych.cli.outputs import prove_writable, write_atomically
from diptych.errors import InputError, explained
from diptych.launcher import is_follower
from diptych.options import Options
from diptych.validation import suggest

PARTS = ("request", "distil", "bf16", "fp8", "concurrent", "baseline", "startup", "load", "shares")


@with_flags(Options)
def bench(
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help="A folder or hub id. By default the built-in model; for speed, random weights of real size.",
        ),
    ] = None,
    only: Annotated[str | None, typer.Option(help=f"Some of these parts, with commas: {','.join(PARTS)}.")] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="How often each request is timed (3).")] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=64, help="The prompt of a whole request (1250, or 128 for GLM-Image and Z-Image).")
    ] = None,
    reasoning_tokens: Annotated[int | None, typer.Option(min=16, help="What a whole request writes (400).")] = None,
    context_tokens: Annotated[
        int | None, typer.Option(min=64, help="What precedes a timed step or token (1600).")
    ] = None,
    side: Annotated[
        int | None, typer.Option(min=32, help="For GLM-Image and Z-Image: the picture's height and width (1024).")
    ] = None,
    quality: Annotated[
        bool, typer.Option("--quality", help="Measure what each lossy setting does to pictures, in place of speed.")
    ] = False,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1, help="With --quality: prompts a task. By default 100 for the built-in model on a GPU, else 4."
        ),
    ] = None,
    sheet: Annotated[
        Path | None, typer.Option(help="With --quality: the contact sheet, by default quality.png.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Measure each layer's error on the tuned and FP8 paths, in place of speed.")
    ] = False,
    prompt: Annotated[str | None, typer.Option(help="With --check: the prompt that goes through the layers.")] = None,
    **flags: Any,
) -> None:
    """Measure speed and memory, or quality. Prints JSON, and a table on standard error."""
    if quality and check:
        raise InputError("Give either --quality or --check.")
    lengths = {"prompt": prompt_tokens, "reasoning": reasoning_tokens, "context": context_tokens}
    own: dict[str, dict[str, object]] = {
        "speed": {"only": only, "repeats": repeats, "side": side}
        | {f"{name}-tokens": count for name, count in lengths.items()},
        "--quality": {"samples": samples, "sheet": sheet},
        "--check": {"prompt": prompt},
    }
    mode = "--quality" if quality else "--check" if check else "speed"
    for owner, values in own.items():
        if owner != mode and (stray := [name for name, value in values.items() if value is not None]):
            raise InputError(f"--{stray[0]} is for measuring {owner}; leave it out.")
    options = for_launch(given(Options, flags))
    if check and Options(**options).parallel:
        raise InputError("--check runs on one device; leave out the layout.")
    if mode != "speed" and (fixed := options.keys() & {"dtype", "quantization"}):
        raise InputError(f"{mode} compares the precisions itself; leave out --{min(fixed)}.")

    with explained("running the benchmark"):
        if quality:
            _quality(model, options, samples, sheet or Path("quality.png"))
        elif check:
            from diptych.bench.hunyuan.check import check_layers

            _print(*check_layers(model, Options(**options), prompt))
        else:
            chosen = {name: count for name, count in (lengths | {"side": side}).items() if count}
            _speed(model, options, only, repeats or 3, chosen)


def _print(report: dict[str, Any], table: Table) -> None:
    if not is_follower():
        Console(stderr=True).print(table)
        print(json.dumps(report, indent=1))


def _quality(model: str | None, options: dict[str, Any], samples: int | None, sheet: Path) -> None:
    if sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet is {sheet}, but it should end in .png.")
    prove_writable(sheet)
    from diptych.bench.quality import measure_quality

    report, table, picture = measure_quality(model, options, samples)
    _print(report | {"sheet": str(sheet)}, table)
    if not is_follower():
        write_atomically(sheet, True, lambda file: picture.save(file, "PNG"))


def _speed(model: str | None, options: dict[str, Any], only: str | None, repeats: int, lengths: dict[str, int]) -> None:
    asked = only.split(",") if only else []
    if unknown := [part for part in asked if part not in PARTS]:
        raise InputError(f"--only has {unknown[0]!r}; {suggest(unknown[0], PARTS)}")
    from diptych.bench.figures import machine, table
    from diptych.bench.speed import open_suite

    suite = open_suite(model, options, lengths, repeats)
    if foreign := [part for part in asked if part not in suite.PARTS]:
        raise InputError(f"--only has {foreign[0]!r}, but the parts for {suite.model} are {','.join(suite.PARTS)}.")
    figures = suite.ceilings.figures() if suite.ceilings else []
    try:
        for part in asked or suite.usual_parts():
            logging.getLogger("diptych").info("Measuring: %s", part)
            figures.extend(getattr(suite, part)())
    finally:  # what was measured is worth having, even if a later part failed
        where = machine(Options(**options))
        report = {"machine": where, "model": model, "options": options, "lengths": suite.lengths}
        _print(report | {"figures": [figure.as_json() for figure in figures]}, table(figures, where["device"]))
