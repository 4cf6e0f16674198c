"""`diptych bench`."""

import json
import logging
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from diptych.cli.flags import for_launch, given, with_flags
from diptych.cli.outputs import prove_writable, write_atomically
from diptych.cli.record import OF_THE_DEPLOYMENT
from diptych.config.dialects.vllm_omni_args import FOREIGN
from diptych.config.options import Options
from diptych.config.torchrun import is_follower
from diptych.errors import InputError, explained
from diptych.utils.validation import suggest

PARTS = (
    "request",
    "distil",
    "bf16",
    "fp8",
    "concurrent",
    "baseline",
    "startup",
    "load",
    "shares",
    "lossy",
    "handoff",
    "small",
)


@with_flags(Options, skip=FOREIGN)
def bench(
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help="A folder or hub id. By default the built-in model; for speed, random weights of real size.",
        ),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(help=f"Some of these parts, with commas: {', '.join(PARTS)}. With --quality, settings."),
    ] = None,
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
    url: Annotated[str | None, typer.Option(help="Load the server at this address, in place of an engine.")] = None,
    concurrency: Annotated[str | None, typer.Option(help="With --url: clients at once, with commas (1,8).")] = None,
    **flags: Any,
) -> None:
    """Measure speed and memory, or quality. Prints JSON, and a table on standard error."""
    if quality + check + bool(url) > 1:
        raise InputError("Give either --quality or --check or --url.")
    lengths = {"prompt": prompt_tokens, "reasoning": reasoning_tokens, "context": context_tokens}
    own: dict[str, dict[str, object]] = {
        "speed": {"only": only, "repeats": repeats, "side": side}
        | {f"{name}-tokens": count for name, count in lengths.items()},
        "--quality": {"samples": samples, "sheet": sheet, "only": only},
        "--check": {"prompt": prompt},
        "--url": {"concurrency": concurrency, "repeats": repeats, "reasoning-tokens": reasoning_tokens},
    }
    mode = "--quality" if quality else "--check" if check else "--url" if url else "speed"
    for owner, values in own.items():
        if stray := [name for name, value in values.items() if value is not None and name not in own[mode]]:
            raise InputError(f"--{stray[0]} is for measuring {owner}; leave it out.")
    options = for_launch(given(Options, flags))
    if url and (model or options):
        raise InputError("With --url the model and its options are the server's; leave them out.")
    if check and (Options(**options).parallel or options.keys() & OF_THE_DEPLOYMENT):
        raise InputError("--check runs on one device; leave out the layout.")
    if mode != "speed" and (fixed := options.keys() & {"dtype", "quantization"}):
        raise InputError(f"{mode} compares the precisions itself; leave out --{min(fixed)}.")

    with explained("running the benchmark"):
        if quality:
            _quality(model, options, samples, sheet or Path("quality.png"), only)
        elif url:
            _server(url, concurrency or "1,8", repeats or 3, reasoning_tokens or 400)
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


def _quality(model: str | None, options: dict[str, Any], samples: int | None, sheet: Path, only: str | None) -> None:
    if sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet is {sheet}, but it should end in .png.")
    prove_writable(sheet)
    from diptych.bench.quality import CHOICES, measure_quality

    asked = only.split(",") if only else []
    if unknown := [name for name in asked if name not in CHOICES]:
        raise InputError(f"--only has {unknown[0]!r}; {suggest(unknown[0], CHOICES)}")
    report, table, picture = measure_quality(model, options, samples, asked)
    _print(report | {"sheet": str(sheet)}, table)
    if not is_follower():
        write_atomically(sheet, True, lambda file: picture.save(file, "PNG"))


def _server(url: str, concurrency: str, repeats: int, reasoning_tokens: int) -> None:
    if not re.fullmatch(r"[1-9]\d{0,2}(,[1-9]\d{0,2})*", concurrency):
        raise InputError(f"--concurrency is {concurrency!r}, but it should be numbers from 1 to 999, as in 1,8.")
    from diptych.bench.figures import table
    from diptych.bench.server import ServerLoad

    load = ServerLoad(url, reasoning_tokens)
    figures = list(load.figures([int(clients) for clients in concurrency.split(",")], repeats))
    report = {"url": url, "settings": load.settings, "figures": [figure.as_json() for figure in figures]}
    _print(report, table(figures, load.card["id"]))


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
