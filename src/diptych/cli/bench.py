"""`diptych bench`."""

import json
import sys
from typing import Annotated, Any

import typer

from diptych.cli.flags import given, with_flags
from diptych.errors import InputError, explained
from diptych.options import Options
from diptych.validation import suggest

PARTS = ("request", "distil", "bf16", "baseline", "startup", "load")


@with_flags(Options)
def bench(
    model: Annotated[
        str | None, typer.Option(help="A folder or hub id. By default HunyuanImage-3.0 with random weights.")
    ] = None,
    only: Annotated[str | None, typer.Option(help=f"Some of these parts, with commas: {','.join(PARTS)}.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="How often each request is timed.")] = 3,
    prompt_tokens: Annotated[int, typer.Option(min=64, help="The prompt of a whole request.")] = 1250,
    reasoning_tokens: Annotated[int, typer.Option(min=16, help="What a whole request writes.")] = 400,
    context_tokens: Annotated[int, typer.Option(min=64, help="What precedes a timed step or token.")] = 1600,
    **flags: Any,
) -> None:
    """Measure speed and memory. Prints JSON, and a table on standard error."""
    parts = only.split(",") if only else [part for part in PARTS if model is None or part != "distil"]
    if unknown := [part for part in parts if part not in PARTS]:
        raise InputError(f"--only has {unknown[0]!r}; {suggest(unknown[0], PARTS)}")
    options = given(Options, flags)
    Options(**options)

    from rich.console import Console

    from diptych.bench.baseline import require_transformers
    from diptych.bench.figures import table
    from diptych.bench.suite import Suite
    from diptych.bench.workload import Lengths

    if "baseline" in parts:
        require_transformers()
    lengths = Lengths(prompt_tokens, reasoning_tokens, context_tokens)
    with explained("setting up the benchmark"):
        suite = Suite(model, options, lengths, repeats)
    figures = list(suite.ceilings())
    try:
        for part in parts:
            print(f"Measuring: {part}", file=sys.stderr)
            with explained(f"measuring the part {part!r}"):
                figures.extend(getattr(suite, part)())
    finally:  # what was measured is worth having, even if a later part failed
        machine = suite.machine()
        Console(stderr=True).print(table(figures, f"{machine['device']}: {machine['kernels']}"))
        report = {"machine": machine, "model": model, "options": options, "lengths": vars(lengths)}
        print(json.dumps(report | {"figures": [figure.as_json() for figure in figures]}, indent=1))
