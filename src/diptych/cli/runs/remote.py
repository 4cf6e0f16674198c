"""What `diptych generate --url` does differently: the server decides the model, the options and the LoRAs on offer."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diptych.cli.runs import old_records
from diptych.cli.runs.record import is_old, load_record, obsolete_fields, read_record
from diptych.client import API_KEY_VARIABLE, Client
from diptych.config.options import RESULT_OPTIONS
from diptych.errors import InputError
from diptych.request import Request, Tag, fields_tagged, request_fields
from diptych.utils.records import fingerprint

log = logging.getLogger("diptych")

Json = dict[str, Any]

_OF_THE_ENGINE = ("model", "ar_stage", *RESULT_OPTIONS)  # entries of an identity


def connect(url: str, api_key: str | None, model: str | None, options: Mapping[str, Any]) -> Client:
    """Return a client of the server once that has started. `model` must be one of its names."""
    if options:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in options)
        raise InputError(f"{flags} cannot change a running server. Pass that to `diptych serve`, or leave out --url.")
    client = Client(url, api_key or os.environ.get(API_KEY_VARIABLE, "").strip(), model)
    client.wait_until_started()
    log.info("Using %s at %s.", client.card["id"], client.url)
    return client


def merge_with_served_record(path: Path, fields: Json, client: Client, accepts_model: bool) -> Json:
    """Return the request fields for `--repaint` on a server: those in the PNG, overridden by the flags.

    Unless the user `accepts_model`, the server must have the PNG's model and options.
    """
    record = load_record(path)
    settings, name = record["settings"], client.card["id"]
    if not accepts_model:
        served = client.identity(Request(prompt="-", lora=""))
        if differing := _engine_differences(record, served):
            raise InputError(
                f"{path} was made with another {' and another '.join(differing)} than the server's. Leave out --url to "
                f"repeat it exactly, or pass --model {name} to accept the server's."
            )
        if fingerprint(served.get("weight_updates")) != fingerprint(record["identity"].get("weight_updates")):
            raise InputError(
                f"The server may have other weights than {path} was made with, since update_weights has changed one "
                f"or the other. Pass --model {name} to accept the server's."
            )
    skip = {*fields, *_OF_THE_ENGINE, "family"} | obsolete_fields(record, fields)
    is_same_family = settings["family"] == client.card["family"]
    if not is_same_family:
        log.warning("%s is not of the family %s, so only the input, size and seed are kept.", name, settings["family"])
        skip |= {*request_fields()} - {*fields_tagged(Tag.PORTABLE)}
    recorded, _ = read_record(path, skip | {"lora"})
    if "lora" not in skip:
        names = [_served_lora(path, file, client) for file in record["identity"].get("lora", ())]
        recorded["lora"] = names or ""  # "" turns the server's default off
    if settings.get("device") == "cpu":
        recorded["generator_device"] = "cpu"  # or on a GPU the seed would give other noise
    if is_old(record) and is_same_family:
        recorded = old_records.earlier_defaults(record, recorded | fields, fields) | recorded
    return recorded | fields


def _engine_differences(record: Json, served: Json) -> list[str]:
    """Return the entries of the engine in which a server's identity differs from a record."""
    made, used = record["identity"], record["settings"]
    names = [name for name in _OF_THE_ENGINE if name in made or name in served]
    if "controlnet" in names and not made.keys() & {"control_image", "mask"}:
        names.remove("controlnet")  # it took no part
    return [name for name in names if fingerprint(served.get(name)) != fingerprint(made.get(name, used.get(name)))]


def _served_lora(png: Path, file: Json, client: Client) -> str:
    """Return the name under which the server offers a recorded LoRA. It is found by its content."""
    for name in sorted(client.card["adapters"], key=lambda name: name != file["name"]):
        if fingerprint(client.identity(Request(prompt="-", lora=name))["lora"]) == fingerprint([file]):
            return str(name)
    raise InputError(
        f"{png} was made with the LoRA {file['name']}, which the server does not offer. Add it to the server's "
        "--lora-modules, or name another with --lora."
    )
