"""Plans a run of `diptych generate` before the model loads: each row's request and files, and what is left to do."""

import functools
import itertools
import logging
import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diptych.cli.prompts import tensor_files
from diptych.cli.prompts.rows import PromptEntry, normalize_key
from diptych.cli.runs import outputs
from diptych.cli.runs.resume import EarlierRun
from diptych.client import Client
from diptych.config import preview
from diptych.errors import InputError, explained
from diptych.request import (
    Request,
    Tag,
    fields_in_use,
    fields_tagged,
    image_seed,
    input_images,
    request_fields,
    strings_in,
)
from diptych.utils.files import remove_leftovers
from diptych.utils.images import open_image
from diptych.utils.masks import read_mask
from diptych.utils.output_names import LATENTS_SUFFIX, OutputFile, OutputNames, latents_path, overwrite_check

if TYPE_CHECKING:
    from diptych.engine.planning.placement import Placement

log = logging.getLogger("diptych")

_SAME_ERROR_ROWS = 10  # the rows that are listed with one message; the others are counted
_IMAGE_CHECKERS = 4  # threads
_FILES_OF_A_FOLDER = ("*.json", "*.safetensors", "*/*.json", "*/*.safetensors")
_FOLDS_CASE = sys.platform in ("darwin", "win32")


@dataclass(slots=True)
class RowTask:
    """A row of the run. One with an `error`, or whose files are `done`, is reported without being run."""

    index: int  # among all rows, whatever the shard
    origin: str  # starts its messages; empty if it is the only task
    row: Mapping[str, Any]
    request: Request  # unchecked if there is an error
    output_files: list[OutputFile] = field(default_factory=list)
    error: str | None = None
    done: dict[str, Any] | None = None  # what an earlier run's files say of its result
    is_alone: bool = False  # whether the run has no other file, and is not meant to be resumed

    def with_origin(self, message: object) -> str:
        return f"{self.origin}: {message}" if self.origin else str(message)

    @property
    def runs(self) -> bool:
        return self.error is None and self.done is None


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What the flags say about the run as a whole."""

    fields: dict[str, Any]  # of `Request`; a row's own override them
    model: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    client: Client | None = None  # of the server that runs the requests, if no engine is to be started
    other_inputs: Sequence[str | Path] = ()  # the files of prompts, and the PNG that is repainted
    metadata: bool = True  # whether PNGs hold a record
    output: str | None = None
    modality: str | None = None
    shard: tuple[int, int] | None = None  # which, and of how many
    resume: bool = False
    keep_going: bool = False

    @functools.cached_property
    def placement(self) -> "Placement":
        """The model's configs and the resolved options. `--resume` and the engine share them."""
        from diptych.engine.planning.placement import place_stages

        with explained("loading the model"):
            return place_stages(self.model, self.options)


def plan_tasks(entries: Sequence[PromptEntry], run: RunSettings) -> list[RowTask]:
    """Return this shard's tasks. Unless the run is to keep going, report all bad rows and raise an error."""
    tasks = [_make_task(index, entry, run) for index, entry in enumerate(entries)]
    total = sum(_file_count(task.request, run) for task in tasks)
    names = OutputNames(run.output, total, stable=run.resume or run.shard is not None)
    _name_files(tasks, names, run)  # of all shards, so that they agree on the names
    first, stride = run.shard or (0, 1)
    share = tasks[first::stride]
    check_writable = outputs.writability_check()
    earlier = EarlierRun(run.model, run.options, lambda: run.placement, run.client)
    refuse_input = overwrite_check(_input_files(tasks, run))
    for task in (task for task in share if task.runs):
        task.is_alone = total == 1 and not run.resume
        with _as_error_of(task):
            paths = [path for path, _ in task.output_files]
            for path in paths:
                refuse_input(path, with_latents=task.request.return_latents)
            if run.resume:
                task.done, seed = earlier.check(task.request, paths)
                if seed is not None:  # the files of a row that is made again stay as they are
                    task.request = task.request.model_copy(update={"seed": seed})
            for path in paths if task.runs else ():
                check_writable(path)
                if run.shard and names.in_folder and not run.resume and os.path.lexists(path):
                    raise InputError(f"{path} exists. Pass --resume to keep it, or choose another folder with -o.")
    _check_input_files([task for task in share if task.runs])

    if bad := [task for task in (share if run.keep_going else tasks) if task.error]:
        if len(tasks) == 1 and not run.keep_going:
            raise InputError(bad[0].with_origin(bad[0].error))
        _log_errors(bad)
        if not run.keep_going:
            hint = "; --keep-going would run the others" if len(bad) < len(tasks) else ""
            raise InputError(f"{len(bad):,} of {len(tasks):,} rows cannot be used, so nothing was run{hint}.")
    if run.resume:
        log.info("%d of %d rows are already done.", sum(task.done is not None for task in share), len(share))
        earlier.log_notices()
    paths = [path for task in share for path, _ in task.output_files]
    if run.metadata and any(path.suffix.lower() in (".jpg", ".jpeg", ".webp") for path in paths):
        log.warning("Only a PNG records its prompt, seed and settings; --json prints them.")
    for folder in {path.parent for path in paths}:
        remove_leftovers(folder)
    return share


@contextmanager
def _as_error_of(task: RowTask) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        task.error = task.error or str(error)


def _make_task(index: int, entry: PromptEntry, run: RunSettings) -> RowTask:
    """Return an entry's task. Its fields override the flags, and its size replaces theirs in either form."""
    flags = run.fields
    if entry.fields.keys() & {"height", "width"}:
        flags = flags | {"aspect_ratio": None}
    elif "aspect_ratio" in entry.fields:
        flags = flags | {"height": None, "width": None}
    fields, error = flags | entry.fields, entry.error
    if error is None:
        try:
            request = Request.model_validate(fields | tensor_files.from_paths(fields))
            has_images = bool(input_images(request))
            if run.modality and run.modality.startswith("img") != has_images:
                raise InputError(f"--modality {run.modality} {'takes no image' if has_images else 'needs an --image'}.")
            return RowTask(index, entry.origin, entry.row, request)
        except InputError as problem:
            error = str(problem)
    # A bad row still takes its numbered names, so that those of later rows stay the same once it is mended.
    request = Request(prompt="-")
    with suppress(InputError):
        request = Request.model_validate({"prompt": "-", "n": fields.get("n"), "output": fields.get("output")})
    request = request.model_copy(update={"prompt": fields.get("prompt")})
    return RowTask(index, entry.origin, entry.row, request, error=error)


def _file_count(request: Request, run: RunSettings) -> int:
    return request.n if request.output == "image" or run.output else 0


def _name_files(tasks: Sequence[RowTask], names: OutputNames, run: RunSettings) -> None:
    """Give each task its files. A task gets an error if one of them is also an earlier task's."""
    if shadowed := names.keys & {"index", "sample"} & {key for task in tasks for key in task.row}:
        key = min(shadowed)
        log.warning("{%s} in the output is counted by Diptych; the rows' own key is {row.%s}.", key, key)
    default_seed = preview(run.options).seed
    seeds = itertools.count(secrets.randbits(32), 64)  # far enough apart for the images of one request
    owners: dict[str, RowTask] = {}
    for task in tasks:
        with _as_error_of(task):
            if "seed" in names.keys and task.request.seed is None:  # the name is needed before the engine would choose
                if run.resume and default_seed is None:
                    raise InputError("--resume cannot find files that are named after a random seed; give --seed.")
                seed = next(seeds) if default_seed is None else default_seed
                task.request = task.request.model_copy(update={"seed": seed})
            request, value_of = task.request, functools.partial(_template_value, task)
            files = names.next_files(request.output, _file_count(request, run), value_of)
            if task.error:
                continue
            _claim([path for path, _ in files], task, owners)
            task.output_files = files


def _claim(paths: list[Path], task: RowTask, owners: dict[str, RowTask]) -> None:
    for path in [*paths, *(map(latents_path, paths) if task.request.return_latents else ())]:
        name = os.path.realpath(path).casefold() if _FOLDS_CASE else os.path.realpath(path)
        if owners.get(name) is task:
            raise InputError(f"Its {len(paths)} images would get one name; put {{sample}} in the output.")
        if name in owners:
            raise InputError(f"{path} is also the file of {owners[name].origin}; put {{index}} in the output.")
        owners[name] = task


def _template_value(task: RowTask, key: str, sample: int) -> object:
    """Return what `{key}` stands for: a number of ours, a key of the row, or a request field that a flag gives."""
    if key in ("index", "sample", "seed"):
        return {"index": task.index, "sample": sample, "seed": image_seed(task.request.seed or 0, sample)}[key]
    key = key if key in task.row else key.removeprefix("row.")
    name = normalize_key(key)
    values = [task.row.get(key), *(value for other, value in task.row.items() if normalize_key(other) == name)]
    if name in request_fields():
        values.append(getattr(task.request, name))
    for value in values:
        if value not in (None, ""):
            return value
    advice = "Give -f a folder of prompt files" if key == "stem" else "Give each row that key"
    raise InputError(f"It has no value for {{{key}}} in the output. {advice}, or write {{index}} or {{seed}}.")


def _files_of(request: Request) -> list[Any]:
    """Return the images and the files of tensors that a request reads."""
    single_files = [getattr(request, name) for name in fields_in_use(request, tensor_files.FILE_FIELDS)]
    return input_images(request) + single_files


def _input_files(tasks: Sequence[RowTask], run: RunSettings) -> set[str | Path]:
    """Return all that the run's options and requests name, and the weights and configs in any folder among that."""
    known = preview(run.options)
    given: list[Any] = [run.other_inputs, run.model, run.options, dict(known.options), known.config_files]
    given += [(_files_of(task.request), task.request.lora) for task in tasks]
    paths: set[str | Path] = {*strings_in(given)}
    for folder in [Path(os.path.expanduser(path)) for path in paths if os.path.isdir(os.path.expanduser(path))]:
        files = (file for pattern in _FILES_OF_A_FOLDER for file in folder.glob(pattern))
        paths |= {file for file in files if not file.name.endswith(LATENTS_SUFFIX)}
    return paths


def _check_input_files(tasks: Sequence[RowTask]) -> None:
    """Decode each input file once, so that a bad one is found now, and not after minutes of loading."""

    @functools.cache
    def problem(opener: Callable[..., object], *arguments: Any) -> str | None:
        try:
            opener(*arguments)
        except InputError as error:
            return str(error)
        return None

    def ignore(warning: str) -> None:
        """The result will have the warning."""

    def check(task: RowTask) -> None:
        request, images = task.request, input_images(task.request)
        problems = [problem(open_image, each, number, ignore) for number, each in enumerate(images, 1)]
        for name in fields_in_use(request, fields_tagged(Tag.IMAGE)):
            if name == "mask":
                problems.append(problem(read_mask, request.mask, request.mask_channel, next(iter(images), None)))
            else:
                problems.append(problem(open_image, getattr(request, name), f"The {name.replace('_', ' ')}", ignore))
        problems += [problem(tensor_files.check, *each) for each in tensor_files.files_of(request).items()]
        task.error = " ".join(filter(None, problems)) or None

    with ThreadPoolExecutor(_IMAGE_CHECKERS) as pool:
        list(pool.map(check, [task for task in tasks if _files_of(task.request)]))


def _log_errors(tasks: Sequence[RowTask]) -> None:
    counts = Counter[str | None]()
    for task in tasks:
        counts[task.error] += 1
        if counts[task.error] <= _SAME_ERROR_ROWS:
            log.error("%s", task.with_origin(task.error))
    for error, count in counts.items():
        if count > _SAME_ERROR_ROWS:
            log.error("%s more rows: %s", f"{count - _SAME_ERROR_ROWS:,}", error)
