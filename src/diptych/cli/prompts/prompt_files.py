"""Reads prompt files: plain text with one prompt a line, JSON, a table, or a folder with one prompt a file."""

import json
import logging
import os
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from diptych.cli.prompts import tables
from diptych.cli.prompts.rows import PromptEntry, RowParser, is_field
from diptych.config.dialects.request_aliases import NESTED_KEYS
from diptych.errors import InputError
from diptych.utils.text_files import read_text

log = logging.getLogger("diptych")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DOCUMENT_SUFFIXES = (".rtf", ".xlsx", ".xls", ".ods", ".numbers", ".docx", ".parquet")  # refused, with advice
SUFFIXES = (".txt", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_DOCUMENT_SUFFIXES)

_MAX_SYNTAX_ERRORS = 100  # finding the line of each takes a pass over the file
_NEXT_VALUE = re.compile(r"[^\s,]")
_NEXT_OBJECT = re.compile(r"[^\n]*+\s*+(?:(?<=\n)(?=\{)|\Z)")  # the rest of a line, if an object or nothing follows


def files_in_folder(folder: Path) -> list[Path]:
    """Return a folder's .txt files that are not hidden, sorted by name so that every machine numbers them alike."""
    try:
        visible = [file for file in Path(os.path.expanduser(folder)).iterdir() if not file.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    files = sorted((file for file in visible if file.suffix.lower() == ".txt"), key=lambda file: file.name)
    if not files:
        raise InputError(f"{folder} has no .txt files. Put each prompt into one, or name a file of prompts with -f.")
    if len(files) < len(visible):
        log.info("%s: only the .txt files are read, and not its %d other entries.", folder, len(visible) - len(files))
    return files


def read_whole_prompt(file: Path) -> PromptEntry:
    """Return all of a file's text as one prompt, in a row whose key `stem` is the file's name without its suffix."""
    try:
        fields = {"prompt": read_text(file).strip()}
    except InputError as error:
        return PromptEntry("", {}, {"stem": file.stem}, str(error))  # the message names the file
    return PromptEntry(str(file), fields, {"stem": file.stem} | fields)


def read_prompts(
    path: Path,
    prompt_key: str | None = None,
    other_keys: Collection[str] = (),
    image_key: str | None = None,
    image_root: Path | None = None,
) -> list[PromptEntry]:
    """Return the prompts in a file, or in standard input for `-`. A bad row is an entry with an error.

    The suffix decides the format. With any other suffix, such as .txt, the first line does.
    """
    text, suffix = read_text(path), path.suffix.lower()
    parser = RowParser(path, prompt_key, other_keys, image_key, image_root)
    if not text.strip():
        entries = []
    elif suffix in _JSON_SUFFIXES or (suffix not in _TABLE_SUFFIXES and re.match(r'\s*[\[{][\s{]*"', text)):
        entries = list(_parse_json(text, parser))
    else:
        header = tables.find_header(text, parser.prompt_key)
        if suffix in _TABLE_SUFFIXES or prompt_key or _starts_as_table(text, header):
            entries = tables.read_table(text, header, parser)
        else:
            entries = _parse_lines(text, path)
    if not entries:
        raise InputError(f"{path} holds no prompts; write one prompt a line.")
    parser.log_notices()
    return entries


def _starts_as_table(text: str, header: tables.Header | None) -> bool:
    """Return whether the text has a header, with or without a column of prompts."""
    if header is not None:
        return header.is_first or header.separator == "\t"
    cells = re.split(f"[{tables.SEPARATORS}]", text.lstrip().partition("\n")[0][:10_000].replace('"', ""))
    return len(cells) > 1 and all(re.fullmatch(r"\w*", cell) for cell in cells) and any(map(is_field, cells))


def _parse_lines(text: str, path: Path) -> list[PromptEntry]:
    """Return a prompt for each line. Where a spreadsheet has plainly quoted some, its quotes are taken off."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    quoted = [number for number, line in lines if line.startswith('"')]
    cells = list(tables.records(text, tables.ONE_COLUMN)) if quoted else []
    if cells and all(len(record.cells) == 1 for record in cells):
        starts = set(quoted)
        if any(record.line in starts and '"' in record.cells[0] for record in cells):  # so its quotes were doubled
            log.info("%s is quoted as a spreadsheet saves a column; those quotes are not part of the prompts.", path)
            lines = [(record.line, record.cells[0].strip()) for record in cells]
        else:
            log.warning(
                "%s, line %d is in quotes, which stay in the prompt. If a spreadsheet added them, give the column the "
                "header 'prompt'.",
                path,
                quoted[0],
            )
    if len(lines) > 1 and all("\t" in line for _, line in lines):
        log.warning("%s has tabs, but each whole line is a prompt. For a table, pass --prompt-column NAME.", path)
    return [PromptEntry.of_text(f"{path}, line {number}", line) for number, line in lines]


def _parse_json(text: str, parser: RowParser) -> Iterator[PromptEntry]:
    """Parse any sequence of JSON values: one a line, spread over lines, separated by commas, in an array, or keyed."""
    decoder, path = json.JSONDecoder(object_pairs_hook=_without_repeats), parser.path
    line, counted, position, syntax_errors = 1, 0, 0, 0
    while found := _NEXT_VALUE.search(text, position):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        origin = f"{path}, line {line}"
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError, InputError) as error:
            syntax_errors += 1
            rest = _NEXT_OBJECT.match(text, start) if text[start] != "[" else None
            if rest is None or syntax_errors > _MAX_SYNTAX_ERRORS:  # where the next row begins is not certain
                raise InputError(f"{origin}: {_json_problem(error)}") from None
            position = rest.end()
            yield PromptEntry(origin, {}, {}, _json_problem(error))
            continue
        if isinstance(value, list):
            yield from (_entry(item, f"{path}, item {number}", parser) for number, item in enumerate(value, 1))
        elif _is_keyed_rows(value, parser):
            yield from (_keyed_entry(key, row, parser) for key, row in value.items())
        else:
            yield _entry(value, origin, parser)


def _is_keyed_rows(value: Any, parser: RowParser) -> bool:
    """Return whether a value is an object of rows, and not one row: it has no prompt, and holds mostly objects."""
    if not isinstance(value, dict):
        return False
    others = [item for key, item in value.items() if not isinstance(item, dict) or key in NESTED_KEYS]
    has_prompt = any(parser.holds_prompt(key) and not isinstance(item, dict) for key, item in value.items())
    return not has_prompt and 2 * len(others) < len(value)


def _keyed_entry(key: str, row: Any, parser: RowParser) -> PromptEntry:
    """Return the entry of a row in an object. Its id is its key `key`, unless it has one of that name."""
    origin = f"{parser.path}, key {reprlib.repr(key)}"
    if not isinstance(row, dict):
        return PromptEntry(origin, {}, {"key": key}, f"expected an object of request fields, not {reprlib.repr(row)}.")
    return parser.parse(origin, row)._replace(row={"key": key} | row)


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        return f'{problem}. Each line should look like {{"prompt": "a red fox", "seed": 7}}.'
    if isinstance(error, InputError):
        return str(error)
    return "It is nested too deeply." if isinstance(error, RecursionError) else "It has a number that is too long."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((repeated, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"{reprlib.repr(repeated)} is given twice; keep one.")
    return found


def _entry(value: Any, origin: str, parser: RowParser) -> PromptEntry:
    if isinstance(value, str):
        return PromptEntry.of_text(origin, value)
    if isinstance(value, dict):
        return parser.parse(origin, value)
    problem = f"expected a prompt in quotes or an object of request fields, not {reprlib.repr(value)}."
    return PromptEntry(origin, {}, {}, problem)
