"""`diptych doctor`: tests the machine and a model's files, and prints a report."""

import contextlib
import os
import re
import time
from collections import Counter
from typing import Annotated

import typer

from diptych.cli.arguments.flags import ModelArgument, one_model
from diptych.config.options import Options
from diptych.doctor.checks import Target
from diptych.doctor.diagnosis import diagnose
from diptych.errors import InputError

_INDENT = " " * 9


def doctor(
    name: ModelArgument = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="Also check this folder or Hub id. Its weights are not downloaded."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a model on the Hub.")] = None,
    weights: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A file that replaces a part of the model. One on the Hub is downloaded."),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A folder or a GGUF file with the model's tokenizer.")] = None,
    gpus: Annotated[
        int | None, typer.Option(help="Also test the collectives, and the built-in model, on this many devices.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="The device to test: cpu, cuda or cuda:N. All ranks share a cuda:N.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=86400, help="The seconds that each check may take.")] = 120,
) -> None:
    """Test this machine, and print a report for a bug report.

    Each failure says what to try. The exit status is 1 if any check has failed.
    """
    options = Options(device=device, gpus=gpus, revision=revision, weights=tuple(weights or ()))
    model = one_model(name, model)
    if model is None and (revision or weights or tokenizer):
        raise InputError("--tokenizer, --revision and --weights belong to a model; name it with --model.")
    target = Target(
        device=options.device,
        gpus=options.gpus,
        model=model,
        revision=revision,
        weights=options.weights,
        tokenizer=tokenizer,
    )
    began, counts, said = time.monotonic(), Counter[str](), set[str]()
    with contextlib.closing(diagnose(target, timeout)) as findings:
        for finding in findings:
            counts[finding.status] += 1
            status = "FAILED" if finding.status == "failed" else finding.status
            _print(f"{status:9}{finding.name}: {finding.detail}")
            for note in finding.notes:
                if note not in said:
                    said.add(note)
                    _print(f"{_INDENT}note: {note}")
            if finding.advice:
                _print(f"{_INDENT}try: {finding.advice}")
    totals = ", ".join(f"{counts[status]} {status}" for status in ("ok", "skipped", "warning", "failed"))
    _print(f"\n{totals}, in {time.monotonic() - began:.0f} s")
    raise typer.Exit(1 if counts["failed"] else 0)


def _print(line: str) -> None:
    """Print a line at once, without the path of the user's home, which holds their name."""
    home = os.path.expanduser("~").rstrip(os.sep)
    if home:
        line = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w-])", "~", line)
    print(line.encode(errors="backslashreplace").decode(), flush=True)  # a file's name may not be valid UTF-8
