"""YAML and JSON, read so that each key knows its line."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from diptych.errors import InputError
from diptych.utils.text_files import read_text
from diptych.utils.validation import suggest

_VARIABLE = re.compile(r"\$\{(?:oc\.env:)?(\w+)(?:(?::-|,)\s*([^}]*))?\}")
_MERGE = "tag:yaml.org,2002:merge"


class ConfigSection(dict[str, Any]):
    """A mapping, and where it and its keys were written."""

    def __init__(self, values: Mapping[Any, Any], source: str) -> None:
        super().__init__({str(name): value for name, value in values.items()})
        self.source, self.sources = source, dict[str, str]()

    def where(self, name: str) -> str:
        return self.sources.get(name, self.source)

    def put(self, name: str, value: Any, source: str) -> None:
        self[name], self.sources[name] = value, source

    def section(self, name: str) -> "ConfigSection":
        """Empty if it is left out."""
        value = self.get(name)
        if value is not None and not isinstance(value, Mapping):
            raise error_at(self.where(name), f"{name} is {value!r}, but it should hold keys with their values.")
        return value if isinstance(value, ConfigSection) else ConfigSection(value or {}, self.where(name))

    def sections(self, name: str) -> list["ConfigSection"]:
        values = self.get(name) or []
        if not isinstance(values, list) or not all(isinstance(value, ConfigSection) for value in values):
            raise error_at(self.where(name), f"{name} should be a list whose entries each start with '- ' and a key.")
        return values

    def allow(self, known: Collection[str]) -> None:
        for name in self:
            if name not in known:
                raise error_at(self.where(name), f"{name!r} is unknown; {suggest(name, known)}")


def error_at(source: str, problem: str) -> InputError:
    return InputError(f"{'Invalid options' if source == 'option' else source}: {problem}")


def unset_variable(value: Any) -> str | None:
    """It stays as it was written, as it is an error only in a value that is used."""
    return found[1] if (found := _VARIABLE.search(str(value))) else None


def read_document(path: Path) -> ConfigSection:
    text = read_text(path)
    if text.lstrip().startswith("{"):  # JSON is YAML, but for its tabs
        text = text.replace("\t", " ")
    try:
        loader = _Loader(text, path)
        document = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise InputError(f"{place}: this is not valid YAML or JSON: {error.problem}{hint}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from None
    if not isinstance(document, ConfigSection) or not document:
        raise InputError(f"{path} holds no settings; it should have 'stages', 'stage_args' or LightX2V's keys.")
    return document


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path

    def _where(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def section(self, node: yaml.MappingNode) -> ConfigSection:
        own = [key for key, _ in node.value if key.tag != _MERGE]
        for number, key in enumerate(own):
            if any(key.value == earlier.value for earlier in own[:number]):
                raise InputError(f"{self._where(key)}: {key.value!r} is given twice; keep one.")
        self.flatten_mapping(node)
        section = ConfigSection({}, self._where(node))
        for key, value in node.value:
            section.put(str(self.construct_object(key)), self.construct_object(value, deep=True), self._where(key))
        return section

    def text(self, node: yaml.ScalarNode) -> str:
        text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as a pair
        return _VARIABLE.sub(lambda found: os.environ.get(found[1], found[0] if found[2] is None else found[2]), text)

    def integer(self, node: yaml.ScalarNode) -> int | str:
        """YAML would read 16:9 in base 60, and 010 in base 8."""
        return node.value if re.search(r":|^0\d", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.section)
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.text)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
