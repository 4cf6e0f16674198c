"""Reads the record in a PNG, and turns it into the request of `--repaint`. docs/formats.md describes its versions."""

import functools
import glob
import json
import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from PIL import PngImagePlugin

from diptych.cli.prompts import tensor_files
from diptych.cli.runs import old_records
from diptych.config import preview
from diptych.config.options import RESULT_OPTIONS
from diptych.errors import InputError
from diptych.family import families
from diptych.request import SupersededBy, Supersedes, Tag, fields_tagged, request_fields
from diptych.result import RECORD_VERSION
from diptych.utils.checksums import places_of
from diptych.utils.image_files import RECORD_KEY
from diptych.utils.records import FILE_OPTIONS, files_in, map_files

log = logging.getLogger("diptych")

Json = dict[str, Any]

_DECODING_FIELDS = fields_tagged(Tag.AR_LENGTH, Tag.SAMPLING)
_SIZE_FIELDS = fields_tagged(Tag.SIZE)
_PORTABLE_OPTIONS = {"device", "dtype", "quantization"}  # like the fields with `Tag.PORTABLE`


class NoRecordError(InputError):
    """A file is not a PNG with a record."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has no record of how it was made; use a PNG as Diptych wrote it.")


def load_record(path: Path) -> Json:
    """Return a PNG's record, migrated if it is old. No pixel is decoded."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist.")
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            record = json.loads(image.info[RECORD_KEY])
        if is_old(record):
            record = old_records.migrate(record)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception:  # Pillow has many ways of failing, and so has a record that was tampered with
        record = None
    match record:
        case {"version": int(version)} if version > RECORD_VERSION:
            raise InputError(f"{path} has a record of version {version}; upgrade Diptych to read it.")
        case {"version": int(), "identity": dict(), "settings": {"model": str(), "family": str()}}:
            return record
    raise NoRecordError(path)


def is_old(record: Json) -> bool:
    return bool(record["version"] < RECORD_VERSION)


def read_record(path: Path, skip: Collection[str] = ()) -> tuple[Json, Json]:
    """Return the request fields that reproduce a PNG, and its options together with "model" and "family".

    The names in `skip` are left out. It is an error if a file of any other cannot be found as it was.
    """
    record = load_record(path)
    settings, identity = record["settings"], record["identity"]
    if "weight_updates" in identity and not {"model", "weights"} & {*skip}:
        raise InputError(
            f"{path} was made after update_weights had changed the model's weights, so the model alone would give "
            "another image. Name a folder or files with those weights, with --model or --weights."
        )
    try:
        # What was used overrides what was asked for, and the record's own keys override both.
        values = {name: value for name, value in identity.items() if name not in _SIZE_FIELDS} | settings | record
        for name in identity.keys() - {*skip, *fields_tagged(Tag.AR_TOKENS), "weight_updates"}:
            if files_in(identity[name]):
                values[name] = map_files(identity[name], functools.partial(_locate, name, path))
        fields = {name: value for name, value in values.items() if name in request_fields() and name not in skip}
        if "lora" in fields and len(fields["lora"]) == 1:
            fields["lora"] = fields["lora"][0]
        for name in fields.keys() & tensor_files.FIELDS:
            index = int(identity.get("latents_index", 0) + identity.get("sample", 0)) if name == "latents" else None
            fields[name] = tensor_files.TensorFile(os.fspath(fields[name]), index)
        if "prompt" in record.get("unrecorded", ()) or not record.keys() & {"prompt", "messages", "prompt_embeds"}:
            raise InputError(f"The record in {path} lacks its prompt. Repeat that request instead.")

        restored = {"model", "family", *RESULT_OPTIONS} - {*skip}
        options = {name: values[name] for name in restored & settings.keys()}
        if "device" in options:
            options["device"] = options["device"].partition(":")[0]  # a CPU and a GPU draw different noise
        if "revision" not in skip and (commit := identity["model"].get("commit")):
            options["revision"] = commit
        if settings.get("quantization_from_files"):
            options.pop("quantization", None)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NoRecordError(path) from None
    return fields, options


def _locate(name: str, png: Path, file: Json) -> str:
    """Return the path or the hub id of a file that the record's entry `name` describes."""
    flag = "--image" if name == "images" else f"--{name.replace('_', '-')}"
    if file["name"] is None and not places_of(file["sha256"] or ""):
        raise InputError(f"{png} was made from {name}, not given as files. Pass them with {flag}.")
    if "path" in file and file["sha256"] is None:
        return old_records.locate_by_path(png, file["path"])
    if file.get("published") and (file["sha256"] is None or name == "controlnet"):
        return os.fspath(file["name"])

    from diptych.engine.sources import source_of

    if file.get("published"):
        if source_of(name, file["name"]).hash() not in (None, file["sha256"]):  # loading reports a failed download
            raise _has_changed(file["name"], png, flag)
        return os.fspath(file["name"])
    changed = None
    for candidate in _candidates(png, file):
        if Path(candidate).is_relative_to(Path.cwd()):
            candidate = os.path.relpath(candidate)
        if file["sha256"] and source_of(name, candidate).hash() == file["sha256"]:
            return os.path.join(".", candidate) if candidate == "builtin" else candidate
        changed = changed or candidate
    if changed:
        raise _has_changed(changed, png, flag)
    raise InputError(
        f"{png} was made from {file['name'] or name}, which is not found. Put it beside the PNG, or pass {flag}."
    )


def _candidates(png: Path, file: Json) -> Iterator[str]:
    """Yield the existing paths that may be a record's file: where it was last seen, and namesakes near the PNG."""
    if "path" in file:
        yield from filter(os.path.exists, [str(png.parent / file["path"]), os.path.expanduser(file["path"])])
    places = [place for place in places_of(file["sha256"] or "") if os.path.exists(place)]
    # Only the latest place counts, so that an unrelated copy does not hide a change of the file that was used.
    yield from sorted(places, key=lambda place: Path(place).name != file["name"])[:1]
    if file["name"]:
        name = glob.escape(Path(file["name"]).name)
        for folder, pattern in ((png.parent, name), (Path(), name), (png.parent / "..", name), (Path(), f"*/{name}")):
            yield from (os.path.abspath(folder / found) for found in glob.iglob(pattern, root_dir=folder))


def _has_changed(file: str, png: Path, flag: str) -> InputError:
    return InputError(
        f"{file} has changed since {png} was made from it. Name the original with {flag}, or this one to accept it."
    )


def merge_with_record(path: Path, fields: Json, options: Json, model: str | None) -> tuple[Json, Json, str | None]:
    """Return the request fields, options and model for `--repaint`: those in the PNG, overridden by the flags."""
    record = load_record(path)
    settings = record["settings"]
    skip = {*fields, *options} | obsolete_fields(record, fields)
    if "weights" in options:
        skip.add("quantization")
    if options.get("cache_backend") not in (None, settings.get("cache_backend")):
        skip.add("cache_config")
    is_same_family = True
    if model:
        skip |= {"model", "revision", "load_format"}
        _, portable = read_record(path, {*request_fields(), *FILE_OPTIONS, *RESULT_OPTIONS} - _PORTABLE_OPTIONS)
        is_same_family, brings_own_format = _inspect_model(model, portable, options)
        if not is_same_family:
            log.warning(
                "%s is not of the family %s, so only the input, size and seed are kept.", model, settings["family"]
            )
            skip |= {*request_fields(), *RESULT_OPTIONS} - {*fields_tagged(Tag.PORTABLE)} - _PORTABLE_OPTIONS
        if brings_own_format:
            skip |= {"quantization", "ignored_layers"}

    old_fields, old_options = read_record(path, skip | {"family"})
    model = model or old_options.pop("model")
    if settings.get("device") == "cpu" and not options.get("device", "cpu").startswith("cpu"):
        old_fields["generator_device"] = "cpu"  # or the seed would give other noise
    merged, merged_options = old_fields | fields, old_options | options
    if is_old(record) and is_same_family:
        merged = old_records.earlier_defaults(record, merged, fields) | merged
        if "controlnet" in old_options:
            old_records.with_earlier_controlnet(path, merged, merged_options, model)
    elif "controlnet" in old_options:
        _check_published_controlnet(path, record["identity"]["controlnet"], model, merged_options)
    return merged, merged_options, model


def obsolete_fields(record: Json, flags: Json) -> set[str]:
    """Return the recorded fields that the flags make obsolete, such as the reasoning if a new one is asked for."""
    given = flags.keys()
    obsolete = {*fields_tagged(*map(SupersededBy, given))}
    obsolete |= {name for name in request_fields() if given & {*fields_tagged(Supersedes(name))}}
    is_new_inpainting = "images" in given if "mask" in record["identity"] else "mask" in given
    if is_new_inpainting or "aspect_ratio" in given:  # only at the source's own size are its other pixels kept
        obsolete |= {*_SIZE_FIELDS}
    decoding_fields = {*_DECODING_FIELDS}
    family = families().get(record["settings"].get("family"))
    if family is not None and family.ar_output == "prompt":  # the image does not depend on what asked for the prompt
        decoding_fields.update(fields_tagged(Tag.SYSTEM_PROMPT))
    decide_ar_output = {*fields_tagged(Tag.AR_TASK), *decoding_fields}
    if record.keys() & fields_tagged(Tag.AR_TOKENS):  # image tokens fit only one input and one size
        decide_ar_output |= {"images", "mask", *_SIZE_FIELDS}
    if given & decide_ar_output:
        obsolete |= {*fields_tagged(Tag.AR_TEXT, Tag.AR_TOKENS)}  # the AR phase must run again
    is_turned_off = any(flags.get(name) is False for name in fields_tagged(Tag.AR_TASK))
    if is_turned_off or not given & decide_ar_output:  # nothing is decoded
        obsolete |= decoding_fields
    is_second_pass = "strength" in record["settings"] and not record.get("images") and "messages" not in record
    fixed_by_latents = {"n"} if is_second_pass else {"seed", "n", *_SIZE_FIELDS}
    if given & fixed_by_latents and "latents" in record["identity"] and "latents" not in given:
        log.warning("The recorded latents are not used, since another seed, size or n needs other noise.")
        obsolete.add("latents")
    if "lora" in given and isinstance(record["settings"].get("lora_scale"), list):
        obsolete.add("lora_scale")
    return obsolete


def _inspect_model(model: str, recorded: Json, flags: Json) -> tuple[bool, bool]:
    """Return whether a model is of the recorded family, and whether its format rules out the recorded quantization."""
    from diptych.models.registry import open_family
    from diptych.quant import runs_from
    from diptych.runtime.model import build_on_meta

    options = preview({name: recorded[name] for name in recorded.keys() & _PORTABLE_OPTIONS} | flags).options
    checkpoint, build = open_family(model, options)
    declared = None if options.load_format == "dummy" else checkpoint.declared_quantization()
    stored = declared and (declared.quantization or declared.tool)
    is_same_family = build_on_meta(build).family.name == recorded["family"]
    return is_same_family, bool(stored and not runs_from(recorded.get("quantization"), stored))


def _check_published_controlnet(png: Path, file: Json, model: str | None, options: Json) -> None:
    """Refuse a ControlNet from the hub that has changed. Only the model's family knows which file its id means."""
    if file.get("published") and file["sha256"]:
        from diptych.engine.sources import controlnet_source
        from diptych.models.registry import open_family

        checkpoint, _ = open_family(model, preview(options).options)
        if controlnet_source(file["name"], checkpoint).hash() != file["sha256"]:
            raise _has_changed(file["name"], png, "--controlnet")
