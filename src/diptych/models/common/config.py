"""Reading a checkpoint's settings, with `hf_overrides` on top. Keys that nothing uses are ignored."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from diptych.errors import CheckpointError, InputError
from diptych.utils.validation import describe, suggest


class ConfigModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ConfigFile(ConfigModel):
    NAME: ClassVar[str]

    @classmethod
    def read(cls, values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Self:
        merged = _override(cls, {name: value for name, value in values.items() if value is not None}, overrides or {})
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            raise CheckpointError(f"{cls.NAME} does not describe a model that can be run: {describe(error)}") from None


def _override(section: type[BaseModel], values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, value in overrides.items():
        if name not in section.model_fields:
            raise InputError(f"hf_overrides has {name!r}, which has no effect; {suggest(name, section.model_fields)}")
        kind = section.model_fields[name].annotation
        if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, BaseModel):
            value = _override(kind, merged.get(name, {}), value)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            if unknown := sorted(value.keys() - merged[name].keys()):
                raise InputError(
                    f"hf_overrides has {unknown[0]!r}, which {name} lacks; {suggest(unknown[0], merged[name])}"
                )
            value = merged[name] | value
        merged[name] = value
    return merged
