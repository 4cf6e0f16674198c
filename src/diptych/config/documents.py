"""Reads YAML and JSON config files, and keeps each key's line for the errors and warnings that name it."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from diptych.errors import InputError
from diptych.utils.text_files import read_text
from diptych.utils.validation import suggest

# ${NAME}, ${NAME:-default}, or OmegaConf's ${oc.env:NAME,default}
_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?(\w+)(?:(?::-|,)\s*([^}]*))?\}")
_MERGE_TAG = "tag:yaml.org,2002:merge"


class ConfigSection(dict[str, Any]):
    """A mapping that knows where it and each of its keys were written."""

    def __init__(self, values: Mapping[Any, Any], source: str) -> None:
        super().__init__({str(name): value for name, value in values.items()})
        self.source = source
        self.sources: dict[str, str] = {}

    def source_of(self, name: str) -> str:
        """Return where the key `name` was written, as in "config.yaml, line 3"."""
        return self.sources.get(name, self.source)

    def put(self, name: str, value: Any, source: str) -> None:
        self[name], self.sources[name] = value, source

    def section(self, name: str) -> "ConfigSection":
        """Return the mapping under `name`, which is empty if the key is left out."""
        value = self.get(name)
        if value is not None and not isinstance(value, Mapping):
            raise error_at(self.source_of(name), f"{name} is {value!r}, but it should hold keys with their values.")
        return value if isinstance(value, ConfigSection) else ConfigSection(value or {}, self.source_of(name))

    def sections(self, name: str) -> list["ConfigSection"]:
        """Return the list of mappings under `name`, which is empty if the key is left out."""
        values = self.get(name) or []
        if not isinstance(values, list) or not all(isinstance(value, ConfigSection) for value in values):
            raise error_at(
                self.source_of(name), f"{name} should be a list whose entries each start with '- ' and a key."
            )
        return values

    def check_keys(self, known: Collection[str]) -> None:
        """Raise an error for the first key that is not among `known`."""
        for name in self:
            if name not in known:
                raise error_at(self.source_of(name), f"{name!r} is unknown; {suggest(name, known)}")


def error_at(source: str, problem: str) -> InputError:
    """Return an error whose message starts with where the problem was written."""
    return InputError(f"{'Invalid options' if source == 'option' else source}: {problem}")


def unset_variable(value: Any) -> str | None:
    """Return the name of an environment variable that `value` refers to but that is not set.

    Loading leaves such a reference as it was written, because it is an error only in a value that is finally used.
    """
    return found[1] if (found := _VARIABLE.search(str(value))) else None


def read_document(path: Path) -> ConfigSection:
    """Read a YAML or JSON file whose top level is a mapping."""
    text = read_text(path)
    if text.lstrip().startswith("{"):  # JSON is valid YAML, except that YAML forbids tabs
        text = text.replace("\t", " ")
    try:
        loader = _Loader(text, path)
        document = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        location = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise InputError(f"{location}: this is not valid YAML or JSON: {error.problem}{hint}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from None
    if not isinstance(document, ConfigSection) or not document:
        raise InputError(f"{path} holds no settings; it should have 'stages', 'stage_args' or LightX2V's keys.")
    return document


def _expand_variable(reference: re.Match[str]) -> str:
    name, default = reference.groups()
    return os.environ.get(name, reference[0] if default is None else default)


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that makes `ConfigSection`s, refuses repeated keys and expands environment variables."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path

    def _source_of(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def section(self, node: yaml.MappingNode) -> ConfigSection:
        keys = [key for key, _ in node.value if key.tag != _MERGE_TAG]
        for number, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:number]):
                raise InputError(f"{self._source_of(key)}: {key.value!r} is given twice; keep one.")
        self.flatten_mapping(node)
        section = ConfigSection({}, self._source_of(node))
        for key, value in node.value:
            section.put(str(self.construct_object(key)), self.construct_object(value, deep=True), self._source_of(key))
        return section

    def text(self, node: yaml.ScalarNode) -> str:
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as a pair
        return _VARIABLE.sub(_expand_variable, text)

    def integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep 16:9 and 010 as text, which YAML would read as numbers in base 60 and base 8."""
        return node.value if re.search(r":|^0\d", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.section)
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)


class WarningLog:
    """Collects warnings and drops repeats."""

    def __init__(self) -> None:
        self._warnings: list[str] = []
        self._ignored_keys: dict[str, dict[str, None]] = {}  # by origin; the inner dict is an ordered set

    def warn(self, warning: str) -> None:
        self._warnings.append(warning)

    def ignore(self, section: ConfigSection, keys: Collection[str]) -> None:
        """Record those of `keys` that `section` has as being without effect."""
        for key in section:
            if key in keys:
                self.no_effect(key, section.source_of(key))

    def no_effect(self, key: str, source: str) -> None:
        """Record a key that is accepted but ignored. The keys of one file share one warning."""
        origin = "the options" if source == "option" else source.rsplit(", line ", 1)[0]
        self._ignored_keys.setdefault(origin, {})[key] = None

    def warnings(self) -> list[str]:
        """Return the warnings in the order in which they arose, with those of ignored keys last."""
        no_effect = [
            f"In {origin}, {', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect here."
            for origin, keys in self._ignored_keys.items()
        ]
        return [*dict.fromkeys(self._warnings), *no_effect]
