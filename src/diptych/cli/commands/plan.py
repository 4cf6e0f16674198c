"""`diptych plan`: shows what an engine would do with some options, without starting one."""

import json
import re
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from diptych.cli.arguments.flags import ModelArgument, ModelFlag, given_values, one_model, with_flags
from diptych.config import preview
from diptych.config.options import Options
from diptych.errors import DiptychError, InputError, explained
from diptych.request import Request

_TITLES = {"ar": "AR phase", "denoise": "Denoising", "all": "Both phases"}
_SIZES = {  # each figure's name, and whether it is of the device's memory
    "available": ("Available", True),
    "peak": ("Planned peak", True),
    "kv_pool": ("KV cache", True),
    "activations": ("Activations", True),
    "step_cache": ("Step cache of one image", True),
    "weights_on_host": ("Offloaded weights", False),
    "encoder_cache": ("Encoder cache, at most", False),
}
_FIGURES = {
    "step_ms": "step (ms)",
    "token_ms": "token (ms)",
    "request_seconds": "request (s)",
    "images_per_second": "images/s",
}


@with_flags(Options)
def plan(
    name: ModelArgument = None,
    model: ModelFlag = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Assume GPUs with this much memory: 24GiB, or one by one, 48GiB,24GiB."),
    ] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Assume this much CPU memory.")] = None,
    compute_capability: Annotated[
        str | None,
        typer.Option(
            metavar="X.Y",
            help="Assume this compute capability, as in 8.6 for an RTX 3090. With --gpu-memory it is 9.0 by default.",
        ),
    ] = None,
    height: Annotated[int | None, typer.Option(help="Plan for images of this height. By default 1024.")] = None,
    width: Annotated[int | None, typer.Option(help="Plan for images of this width. By default 1024.")] = None,
    show_defaults: Annotated[
        bool, typer.Option("--show-defaults", help="Also list the settings that you did not give.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    **flags: Any,
) -> None:
    """Show the layout, memory and estimated speed of a model.

    No weights are loaded. The settings that you gave are listed with their origins. The exit status is 1 if the model
    does not fit.
    """
    gpu_bytes = None if gpu_memory is None else [_parse_size("--gpu-memory", each) for each in gpu_memory.split(",")]
    host_bytes = None if host_memory is None else _parse_size("--host-memory", host_memory)
    capability = _parse_capability(compute_capability)
    sized = None if height is None and width is None else Request(prompt="an image", height=height, width=width)
    options = given_values(Options, flags)
    preview(options)  # bad options are reported before torch is imported
    from diptych.engine.planning.report import make_report

    with explained("planning"):
        report = make_report(one_model(name, model), options, gpu_bytes, host_bytes, capability, sized)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _show(report, show_defaults)
    if not report["fits"]:
        raise DiptychError(" ".join(report["problems"]))


def _parse_size(flag: str, text: str) -> int:
    """Return a size such as "24GiB" in bytes. GB is read as GiB, because that is how GPUs are sold."""
    found = re.fullmatch(r"(\d{1,9}\.?\d*) *([MGT])(i?B)?", text.strip(), re.IGNORECASE)
    if not found or float(found[1]) < 0.001:
        raise InputError(f"{flag} is {text!r}, but it should be a size with its unit, as in 24GiB.")
    return int(float(found[1]) * 1024 ** (2 + "MGT".index(found[2].upper())))


def _parse_capability(text: str | None) -> tuple[int, int] | None:
    """Return a compute capability that is written as 8.6, 86 or sm_86."""
    if text is None:
        return None
    found = re.fullmatch(r"(?:sm_?)?([5-9]|1\d)\.?(\d)a?", text.strip(), re.IGNORECASE)
    if not found:
        raise InputError(f"--compute-capability is {text!r}, but it should be a version such as 8.6 or 12.0.")
    return int(found[1]), int(found[2])


def _show(report: dict[str, Any], show_defaults: bool) -> None:
    """Print the verdict, and then the estimates, the memory and the settings behind it."""
    console = Console(markup=False, highlight=False)
    for line in (report["verdict"], *report["problems"], *report["notes"]):
        console.print(line, soft_wrap=True)
    if report["stages_apart"]:
        console.print("The two phases run as separate stages.")
    on_gpu = all(settings["device"]["value"] != "cpu" for settings in report["phases"].values())
    titles = _TITLES if "ar" in report["phases"] else _TITLES | {"all": "The model"}
    for phase, estimates in report["estimates"].items():
        _show_estimates(console, titles[phase], estimates)
    for phase, first in report["memory_gib"].items():
        ranks = report["memory_gib_by_pipeline_rank"].get(phase, [first])
        which = "one rank" if len(ranks) == 1 else "each pipeline rank"
        table = Table("", "GiB", "memory", title=f"{titles[phase]}: {which}")
        for key, (name, on_device) in _SIZES.items():
            table.add_row(name, _sizes(ranks, key), "GPU" if on_device and on_gpu else "host")
        table.add_row("All weights", _sizes(ranks, "weights"), _place_of_weights(ranks, on_gpu))
        console.print(table)
    for phase, settings in report["phases"].items():
        table = Table("setting", "value", "origin", title=f"{_TITLES[phase]}: devices {settings['devices']['value']}")
        for name, setting in sorted(settings.items(), key=lambda item: item[1]["source"] == "default"):
            if setting["value"] not in (None, {}) and (show_defaults or setting["source"] != "default"):
                table.add_row(name, *(Text(str(part), overflow="fold") for part in setting.values()))
        if table.rows:
            console.print(table)
    if not show_defaults:
        console.print("--show-defaults lists the other settings too.")


def _show_estimates(console: Console, title: str, estimates: dict[str, Any]) -> None:
    """Print the layout in use above its runners-up, and say what would give more images a second."""
    chosen, request = estimates["chosen"], estimates["request"]
    figures = {key: heading for key, heading in _FIGURES.items() if chosen[key] is not None}
    table = Table("layout", "precision", *figures.values(), title=f"{title}: estimates, not measurements")
    for entry in (chosen, *estimates["runners_up"]):
        layout = _layout_name(entry) + (" (in use)" if entry is chosen and estimates["runners_up"] else "")
        precision = entry["precision"] + (", offloaded" if entry["offloads"] else "")
        table.add_row(layout, precision, *(f"{entry[key]:g}" for key in figures))
    console.print(table)

    hardware = " and ".join(f"{count} x {name}" for name, count in estimates["cards"].items())
    if sum(estimates["cards"].values()) > 1:
        bandwidth, source = estimates["interconnect_gb_per_second"], estimates["interconnect_source"]
        hardware += f", linked at {bandwidth:g} GB/s ({source}; see --interconnect)"
    notes = [f"The estimates take the rates of {hardware}."]
    if request["steps"]:
        guidance = "with" if request["branches"] > 1 else "without"
        tokens = f" and {request['new_tokens']} decoded tokens" if request["new_tokens"] else ""
        notes.append(f"A request is {request['steps']} steps {guidance} guidance{tokens}, without encoders and VAE.")
    if best := estimates["most_images"]:
        subject = _layout_name(best)
        if best["replicas"] > chosen["replicas"]:
            subject = f"{best['replicas']} replicas, each on {subject},"
        notes.append(
            f"{subject} would give more images a second under load: {best['images_per_second']:g} "
            f"in place of {chosen['images_per_second']:g}, with {best['request_seconds']:g} s for a request alone. "
            f"{_how_to_choose(best)}"
        )
    if fewer := estimates["fewer_cards"]:
        notes.append(
            f"A request would be quicker without the slower cards: {fewer['request_seconds']:g} s in place of "
            f"{chosen['request_seconds']:g} s. {_how_to_choose(fewer)}"
        )
    for note in notes:
        console.print(note, soft_wrap=True)


def _how_to_choose(entry: dict[str, Any]) -> str:
    flags = " ".join(f"--{name.replace('_', '-')} {_listed(value)}" for name, value in entry["options"].items())
    return f"For that, pass {flags} in place of --gpus and any other degrees."


def _layout_name(entry: dict[str, Any]) -> str:
    name: str = entry["layout"]
    if partition := entry["options"].get("pipeline_layer_partition"):
        name += f" as {_listed(partition)}"
    if entry["ar_layout"] not in (None, entry["layout"]):
        name += f", decoding on {entry['ar_layout']}"
    return name


def _listed(value: int | list[int]) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _sizes(ranks: list[dict[str, float]], key: str) -> str:
    """Return each rank's size, or one size if they are all the same."""
    sizes = [f"{rank[key]:.1f}" for rank in ranks]
    return sizes[0] if len(set(sizes)) == 1 else ", ".join(sizes)


def _place_of_weights(ranks: list[dict[str, float]], on_gpu: bool) -> str:
    if not on_gpu:
        return "host"
    return "GPU and host" if any(sizes["weights_on_host"] for sizes in ranks) else "GPU"
