"""`diptych quantize`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from diptych.cli.flags import ModelArgument, one_model
from diptych.config.options import Options
from diptych.errors import InputError, explained


def quantize(
    output: Annotated[Path, typer.Option("--output", "-o", help="The new folder.")],
    name: ModelArgument = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="A folder or a hub id.")] = None,
    revision: Annotated[str | None, typer.Option(help="The branch, tag or commit of a model on the hub.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
    ] = None,
) -> None:
    """Write a checkpoint in FP8, which gives the same pictures as --quantization fp8."""
    if (model := one_model(name, model)) is None:
        raise InputError("Name a model, as in: diptych quantize --model tencent/HunyuanImage-3.0-Instruct -o fp8/")
    target, options = Path(os.path.expanduser(output)).resolve(), Options(revision=revision, device=device)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{output} exists already; name a new or empty folder.")
    if target == Path.cwd():
        raise InputError(f"{output} is the current folder, which would be replaced; name a new one, as in -o fp8/")
    from diptych.engine.planning.hardware import choose_device
    from diptych.layers.build_config import BuildConfig
    from diptych.loader.export import write_quantized
    from diptych.models import open_family
    from diptych.quant import select_config
    from diptych.runtime.model import build_on_meta

    # So that the partial copy is removed. What nohup ignores stays ignored.
    ending = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in ending}
    try:
        with explained(f"writing {output}"):
            compute_on = choose_device(options)
            checkpoint, build = open_family(model, options)
            quantized = build_on_meta(build, BuildConfig(quant=select_config(options.quantization)))
            write_quantized(checkpoint, quantized.weight_loaders(), options, target, compute_on)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    print(output)
