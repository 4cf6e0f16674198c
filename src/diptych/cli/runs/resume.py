"""Decides for `--resume` whether the files that exist are the ones that a row would make now.

A PNG's record holds its identity. Any other output is noted in a ledger, which holds only digests.
"""

import contextlib
import functools
import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from diptych.cli.prompts import tensor_files
from diptych.cli.runs import old_records, outputs
from diptych.cli.runs.record import NoRecordError, is_old, load_record
from diptych.client import Client
from diptych.config import preview
from diptych.errors import DiptychError, InputError
from diptych.request import Request, Tag, fields_tagged, loras_of
from diptych.result import IMAGE_CHECKSUM_KEY, holds_record
from diptych.utils.checksums import cache_folder, checksum
from diptych.utils.image_files import GENERATED_MARK, IMAGE_FORMATS
from diptych.utils.output_names import latents_path
from diptych.utils.records import fingerprint

if TYPE_CHECKING:
    from diptych.engine.planning.placement import Placement

log = logging.getLogger("diptych")

Json = dict[str, Any]

LEDGER = ".diptych-outputs.jsonl"
_NOT_COMPARED = {"seed", "sample"}  # they are compared apart, since any seed will do for a row that names none
_LABELS = {"lora": "LoRA", "height": "size", "width": "size", "aspect_ratio": "size", "images": "input image"}
_LABELS["weight_updates"] = "version of the weights"
_ledger_lock = threading.Lock()


def note_output(path: Path, identity: Json, is_alone: bool) -> None:
    """Note how a file without a record was made.

    The ledger is beside the file, so that it moves with the folder. A file that `is_alone` in its run is noted in the
    user's cache if that can be written, so that a single command leaves a single file.
    """
    line = {"file": path.name, "sha256": checksum(path), "seed": identity["seed"], "sample": identity["sample"]}
    line["identity"] = _fingerprints(identity)
    if is_alone:
        with contextlib.suppress(OSError):
            return _append(cache_folder() / LEDGER, line | {"file": os.path.abspath(path)})
    return _append(path.with_name(LEDGER), line)


def _append(ledger: Path, line: Json) -> None:
    with _ledger_lock, ledger.open("a") as file:
        file.write(f"\n{json.dumps(line)}")  # the break comes first, since a killed run may have left half a line


def _fingerprints(identity: Json) -> dict[str, str]:
    return {name: fingerprint(value) for name, value in identity.items() if name not in _NOT_COMPARED}


class EarlierRun:
    """The files of earlier runs, as seen by a run with this model and these options, or on a server."""

    def __init__(
        self, model: str | None, options: Mapping[str, Any], place: Callable[[], "Placement"], client: Client | None
    ) -> None:
        self._model, self._place, self._client = model, place, client
        self._checked_options = preview(options).options
        self._old_deployment = functools.cache(lambda family: old_records.deployment_of(family, options))
        self._ledger = functools.cache(_read_ledger)
        self._unverified = 0

    def check(self, request: Request, paths: Sequence[Path]) -> tuple[Json | None, int | None]:
        """Return the manifest's keys if the row's files are all whole, and the seed that those which exist have.

        A whole file that anything else decided is an error.
        """
        identity = functools.cache(lambda: self._identity(request))
        whole = {sample: path for sample, path in enumerate(paths) if outputs.is_whole(path)}
        found = [self._check_file(request, identity, path, sample) for sample, path in whole.items()]
        seed = next((seed for _, seed in found if seed is not None), None)
        wants_latents = request.return_latents and request.output == "image"
        has_latents = functools.partial(_has_latents, with_trajectory=request.return_trajectory)
        if not paths or len(whole) < len(paths) or (wants_latents and not all(map(has_latents, paths))):
            return None, seed
        done: Json = {"files": [*map(str, paths)], "skipped": True}
        if wants_latents:
            done["latents"] = [str(latents_path(path)) for path in paths]
        if record := found[0][0]:
            settings = record["settings"] | {"n": request.n}
            settings |= {name: path for name, path in self._paths(request).items() if path and name in settings}
            text = next((record[name] for name in fields_tagged(Tag.AR_TEXT) if name in record), None)
            done |= {"text": text, "seed": record.get("seed"), "settings": settings}
        return done, seed

    def log_notices(self) -> None:
        if self._unverified:
            log.warning(
                "%d files are from an earlier release, which noted less of how they were made. They are kept, since "
                "all that it noted is unchanged.",
                self._unverified,
            )

    def _check_file(
        self, request: Request, identity: Callable[[], Json], path: Path, sample: int
    ) -> tuple[Json | None, int | None]:
        """Refuse a file unless it is the request's. Return its record if it has one, and the request's seed then."""
        record = None
        if holds_record(path):
            with contextlib.suppress(NoRecordError):
                record = load_record(path)
        if record is None:
            return None, self._check_noted_file(identity, path, sample)
        if is_old(record) and self._client:
            raise InputError(f"{path} is from an earlier release, and can be checked only without --url.")
        try:
            if is_old(record):
                self._unverified += 1
                deployment = self._old_deployment(record["settings"]["family"])
                seed = record["seed"] - sample
                names = old_records.differences(record, request, seed, self._model, deployment)
            else:
                made, used = record["identity"], _fingerprints(record["settings"])
                seed = made["seed"]
                names = _differences(identity(), sample, made | {"identity": _fingerprints(made)}, used)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise NoRecordError(path) from None
        if names:
            raise _made_otherwise(path, names)
        return record, int(seed)

    def _check_noted_file(self, identity: Callable[[], Json], path: Path, sample: int) -> int | None:
        notes = self._ledger(path.with_name(LEDGER)).get(path.name, [])
        with contextlib.suppress(OSError):
            notes = notes + self._ledger(cache_folder() / LEDGER).get(os.path.abspath(path), [])
        if not notes and _may_be_from_earlier_release(path):
            self._unverified += 1
            return None
        digest, names = checksum(path), None
        for note in (note for note in notes if note["sha256"] == digest):
            if not (names := _differences(identity(), sample, note, {})):
                return int(note["seed"])
        if names:
            raise _made_otherwise(path, names)
        raise InputError(f"{path} has no record of how it was made. Delete it, or choose another output with -o.")

    @functools.cached_property
    def _identity(self) -> Callable[[Request], Json]:
        """The function that gives a request's identity. This reads the model's configs, and loads no weights."""
        if self._client:
            return functools.partial(self._client.identity, load=tensor_files.load)
        from diptych.engine.core import complete_request
        from diptych.engine.identity import EngineIdentity, RequestIdentity

        try:
            placement = self._place()
        except InputError as error:  # this is no row's fault, and ends the run
            raise DiptychError(str(error)) from error
        of_engine = EngineIdentity(placement.checkpoint, placement.deployment)()

        def identity(request: Request) -> Json:
            of_request = RequestIdentity(complete_request(request, placement.deployment, placement.model))
            of_request.hash()
            return of_request() | of_engine

        return identity

    def _paths(self, request: Request) -> Json:
        """Return the settings for which a record has only names, as this run would report them."""
        options, loras = self._checked_options, [source for source, _ in loras_of(request)]
        paths: Json = {"model": self._model, "weights": list(options.weights), "controlnet": options.controlnet}
        return paths | {"tokenizer": options.tokenizer, "lora": loras[0] if len(loras) == 1 else loras}


def _differences(identity: Json, sample: int, made: Json, used: Mapping[str, str]) -> list[str]:
    """Return the names of the entries in which an identity differs from that of a file.

    A value that was left to its default then may be asked for now, if it is the one that was `used`.
    """
    now, then = _fingerprints(identity), made["identity"]
    names = [name for name in now if now[name] != then.get(name, used.get(name))]
    names += [name for name in then if name not in now]
    if identity.get("seed", made["seed"]) != made["seed"] or sample != made["sample"]:
        names.append("seed")
    return names


def _made_otherwise(path: Path, names: Sequence[str]) -> InputError:
    causes = " and another ".join(dict.fromkeys(_LABELS.get(name, name) for name in names))
    return InputError(f"{path} was made with another {causes}. Delete it, or choose another output with -o.")


def _read_ledger(ledger: Path) -> dict[str, list[Json]]:
    """Return a ledger's notes by the name of their file. A line that is damaged is passed over."""
    notes = defaultdict(list)
    with contextlib.suppress(FileNotFoundError), ledger.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                match note := json.loads(line):
                    case {"file": str(name), "sha256": _, "seed": int(), "sample": int(), "identity": dict()}:
                        notes[name].append(note)
    return notes


def _may_be_from_earlier_release(path: Path) -> bool:
    """Earlier releases kept no ledger, and a record in every PNG."""
    if path.suffix.lower() not in IMAGE_FORMATS:
        return True
    return not holds_record(path) and GENERATED_MARK.encode() in path.read_bytes()


def _has_latents(image: Path, with_trajectory: bool) -> bool:
    """Return whether the latents beside an image are whole, and not those of an image that it has replaced."""
    try:
        with safe_open(latents_path(image), "numpy") as file:
            names = file.keys()
            if with_trajectory and "trajectory_latents" not in names:
                return False
            noted = (file.metadata() or {}).get(IMAGE_CHECKSUM_KEY)
    except (OSError, SafetensorError):
        return False
    return noted is None or bool(noted == checksum(image))
