"""Rewrites what Typer cannot declare into flags that it can. Typer then parses the whole command line.

vLLM has flags with a key in their name (`--stage-0-devices 0`, `-ac.backend X`) and flags with any number of values
(`--api-key A B`), and Typer has neither. With `--omni`, an unknown flag is named in a warning, unless it is a near miss
of ours. Typer's `ignore_unknown_options` cannot do that: it forgets which words follow which flag, and reads
`--token -mSECRET` as the model SECRET.
"""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diptych.config.dialects.vllm_omni_args import STAGE_KEYWORD, stored_backend
from diptych.config.dialects.vllm_omni_flags import LIST_FLAGS, REFUSED_FLAGS
from diptych.config.documents import read_document
from diptych.errors import InputError
from diptych.family import no_effect

KEY_FLAGS = {"api_key", "named_api_key", "admin_key"}  # their values are secrets

_BACKEND_KEY = re.compile(r".*attention_(backend|config(\.default|\.backend)+)")
_FLAG_NAME = re.compile(r"--[a-z][a-z0-9_-]*|-[a-z]{1,3}|-O\d?")  # another word with a dash may be a secret
_BASE64 = re.compile(r"[A-Za-z0-9/]{16,}")  # a random key may have a slash, as a hub id does
_SECURITY_FLAGS = (
    "--ssl",
    "--tls",
    "--api-key",
    "--named",
    "--admin",
    "--auth",
)  # to ignore one would leave a server open
_TYPO_LETTERS = 3
_TYPO_SIMILARITY = 0.9  # for long flags, in which more letters may differ


@dataclass
class ServeExtras:
    """What `diptych serve` needs besides the values of its flags."""

    warnings: list[str] = field(default_factory=list)
    last_values: list[tuple[str, str]] = field(default_factory=list)  # of flags that may have swallowed the model
    default_model: str | None = None  # the one in the file of --config

    def take_model(self, values: dict[str, Any]) -> tuple[str | None, str | None]:
        """Take the model out of the flags' `values`, as in `--api-key KEY MODEL`. Return it and the flag before it."""
        found = [(word, flag) for flag, word in self.last_values if _is_model(word, flag)]
        if len(found) > 1:
            raise InputError(f"{found[0][1]} and {found[1][1]} could each end with the model. Put it before the flags.")
        if not found:
            return self.default_model, None
        model, flag = found[0]
        if _name(flag) in LIST_FLAGS:
            values[_name(flag)].remove(model)
        return model, flag


@dataclass
class _Flag:
    """A flag with the words between it and the next one."""

    spelling: str
    option: Any  # Typer's, or None if it has none of this spelling
    keys: list[str]  # those after dots
    words: list[str]
    is_attached: bool  # whether the first word was written as --flag=word
    is_from_file: bool = False

    @classmethod
    def of(cls, text: str, options: dict[str, Any], is_from_file: bool = False) -> "_Flag":
        head, equals, value = text.partition("=")
        spelling, *keys = head.split(".")
        if spelling not in options and (hyphenated := spelling.replace("_", "-")) in options:
            spelling = hyphenated
        return cls(spelling, options.get(spelling), keys, [value] if equals else [], bool(equals), is_from_file)

    @property
    def name(self) -> str:
        """The same for all spellings of one flag."""
        return self.option.name.rpartition("__")[2] if self.option else _name(self.spelling)

    def args(self) -> list[str]:
        takes_list = self.name in LIST_FLAGS and self.option and self.option.multiple
        if takes_list and self.words:  # so no key is left over for an error to quote
            return [f"--{self.name}={word}" for word in self.words]
        flag = ".".join([self.spelling, *self.keys])
        return [f"{flag}={self.words[0]}", *self.words[1:]] if self.is_attached else [flag, *self.words]


def declared_args(context: Any, args: list[str]) -> list[str]:
    """Return a command's arguments as Typer can parse them. For `serve`, leave a `ServeExtras` in `context.meta`."""
    declared = [each for each in context.command.get_params(context) if each.param_type_name == "option"]
    options = {spelling: option for option in declared for spelling in (*option.opts, *option.secondary_opts)}
    end = args.index("--") if "--" in args else len(args)
    arguments, flags = _group(args[:end], options)
    if "--omni" in options:
        extras = context.meta["extras"] = ServeExtras()
        flags = _without_unknown(context, _config_file_flags(flags, options, extras) + flags, options, extras)
    return [*arguments, *_with_keys_as_json(flags, options), *args[end:]]


def _name(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_")


def _group(args: list[str], options: dict[str, Any]) -> tuple[list[str], list[_Flag]]:
    """Return the words before the first flag, and the flags."""
    arguments: list[str] = []
    flags: list[_Flag] = []
    awaits_value = False
    for arg in args:
        flag = _Flag.of(arg, options) if re.match(r"--?[A-Za-z]", arg) else None
        if awaits_value and flag and flag.option and KEY_FLAGS & {flag.name, flags[-1].name}:
            raise InputError(f"{flags[-1].spelling} needs a value before {flag.spelling}.")
        if flag and not awaits_value:
            flags.append(flag)
            awaits_value = flag.option is not None and not flag.option.is_flag and not flag.words
        else:
            (flags[-1].words if flags else arguments).append(arg)
            awaits_value = False
    return arguments, flags


def _config_file_flags(flags: list[_Flag], options: dict[str, Any], extras: ServeExtras) -> list[_Flag]:
    """Return the flags in the YAML file that `--config` names. As in vLLM, the command line overrides them.

    They do not become Typer's `default_map`, because they too may be unknown, or have a key in their name.
    """
    paths = [flag.words[0] for flag in flags if flag.name == "config" and flag.words]
    if not paths:
        return []
    document = read_document(Path(paths[-1]))
    given = {flag.name for flag in flags}
    args = []
    for key, value in document.items():
        flag = _Flag.of(f"--no-{key}" if value is False else f"--{key}", options)
        if value is None or flag.name in given:
            continue
        value = _with_stored_backends(key, value, document.source_of(key), extras.warnings.append)
        if flag.name == "model":
            extras.default_model = str(value)
        elif isinstance(value, bool):
            args.append(".".join([flag.spelling, *flag.keys]))
        else:
            items = value if isinstance(value, list) and flag.option and flag.option.multiple else [value]
            args += [f"--{key}={item if isinstance(item, str) else json.dumps(item)}" for item in items]
    return [_Flag.of(arg, options, is_from_file=True) for arg in args]


def _with_stored_backends(key: str, value: Any, source: str, warn: Callable[[str], None]) -> Any:
    """Return a file's value with `stored_backend` applied to each attention backend in it, at any depth of its JSON."""
    if isinstance(value, str) and value.startswith("{") and "backend" in value:
        value = _json_or_text(value)
    if isinstance(value, dict):
        return {name: _with_stored_backends(f"{key}.{name}", each, source, warn) for name, each in value.items()}
    return stored_backend(value, f"{key}={value} ({source})", warn) if _BACKEND_KEY.fullmatch(_name(key)) else value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _without_unknown(context: Any, flags: list[_Flag], options: dict[str, Any], extras: ServeExtras) -> list[_Flag]:
    """Return the flags that are ours, and leave a warning of the others in `extras`."""
    is_for_vllm = any(flag.spelling == "--omni" for flag in flags)
    kept: list[_Flag] = []
    ignored: list[str] = []
    follows_keys = False
    for flag in flags:
        is_short_with_value = flag.spelling[:2] in options and not ignored and not follows_keys  # as in -qfp8
        if flag.option or STAGE_KEYWORD.fullmatch(flag.name) or is_short_with_value:
            kept.append(flag)
            may_end_with_model = flag.name in LIST_FLAGS and len(flag.words) > 1
        else:
            _check_unknown(context, flag, options, is_for_vllm or flag.is_from_file, follows_keys)
            if not _FLAG_NAME.fullmatch(flag.spelling):
                flag.spelling = "a word that begins with '-'"
            ignored.append(flag.spelling)
            may_end_with_model = len(flag.words) > (1 if flag.is_attached else 0)
        if may_end_with_model:
            extras.last_values.append((flag.spelling, flag.words[-1]))
        follows_keys = flag.name.endswith("api_key") and not flag.is_from_file
    if ignored:
        extras.warnings.append(no_effect(list(dict.fromkeys(ignored)), "Diptych has no such flag"))
    return kept


def _check_unknown(context: Any, flag: _Flag, options: dict[str, Any], is_for_vllm: bool, follows_keys: bool) -> None:
    """Raise an error unless this flag, which is not ours, may be ignored. No error quotes its values."""
    spelling = flag.spelling.replace("_", "-")
    if rule := REFUSED_FLAGS.get(spelling.replace("--no-", "--")):
        if not spelling.startswith("--no-") and not (flag.words and rule.is_neutral(flag.words[0])):
            raise InputError(f"{flag.spelling} cannot be used: {rule.unsupported}.")
        return
    near = _near_miss(spelling, options)
    is_name = _FLAG_NAME.fullmatch(flag.spelling)
    if follows_keys and not near and not (is_for_vllm and is_name):
        raise InputError("An unknown flag follows --api-key. If it is a key that begins with '-', write --api-key=KEY.")
    if near:
        context.fail(f"No such option: {flag.spelling}. Did you mean {near}?")
    if spelling.startswith(_SECURITY_FLAGS):
        context.fail(f"No such option: {flag.spelling}. --help lists the flags for keys and TLS.")
    if not is_for_vllm:
        context.fail(f"No such option: {flag.spelling}. If it is one of vLLM's, add --omni to have it ignored.")


def _near_miss(spelling: str, known: Iterable[str]) -> str | None:
    """Return the flag that `spelling` abbreviates or misspells. Many of vLLM's differ from ours by a whole word."""
    if re.fullmatch(r"-\w{1,3}", spelling):  # any two short flags are alike
        return None
    for near in difflib.get_close_matches(spelling, [flag for flag in known if "_" not in flag], n=5):
        matcher = difflib.SequenceMatcher(a=spelling, b=near)
        differing = len(spelling) + len(near) - 2 * sum(block.size for block in matcher.get_matching_blocks())
        if near.startswith(spelling) or differing <= _TYPO_LETTERS or matcher.ratio() >= _TYPO_SIMILARITY:
            return near
    return None


def _is_model(word: str, flag: str) -> bool:
    """Return whether the last value of a flag is a model's folder or hub id."""
    if word == "builtin" or os.path.isdir(os.path.expanduser(word)):
        return True
    if "/" not in word or re.search("[=+{]|://", word):
        return False
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", word) and not _BASE64.fullmatch(word)
    if not is_hub_id:
        raise InputError(
            f"The last value of {flag} could be a key or another value, or the path of a model that does not exist. "
            "Put the model before the flags, or write each value as --flag=VALUE."
        )
    return True


def _with_keys_as_json(flags: list[_Flag], options: dict[str, Any]) -> list[str]:
    """Return the flags as arguments. `--stage-0-devices 0` and `--flag.key 0` become keys of their flag's JSON."""
    for flag in flags:
        if not flag.option and "--stage-overrides" in options:
            _read_stage_flag(flag, options)
    names = {flag.name for flag in flags if flag.option and flag.keys}
    objects: dict[str, Any] = {}
    for flag in sorted(flags, key=lambda flag: bool(flag.keys)):  # a single key overrides the whole object
        if flag.name not in names:
            continue
        if flag.option.metavar != "JSON" or not flag.words:
            raise InputError(f"{flag.spelling} has a key after a dot, so it should take JSON and have a value.")
        *outer_keys, last_key = flag.name, *flag.keys
        target = objects
        for key in outer_keys:
            if not isinstance(target := target.setdefault(key, {}), dict):
                raise InputError(f"{flag.spelling} should be JSON, with an object for {key}.")
        target[last_key] = _json_or_text(flag.words.pop(0))
    args = [f"--{name}={json.dumps(value)}" for name, value in objects.items()]
    for flag in flags:
        args += flag.words if flag.name in names else flag.args()
    return args


def _read_stage_flag(flag: _Flag, options: dict[str, Any]) -> None:
    """Turn `--stage-0-devices 0` into `--stage-overrides.0.devices 0`. Leave any other flag as it is."""
    if not (found := STAGE_KEYWORD.fullmatch(flag.name)):
        return
    stage, key = found.groups()
    if (option := options.get(f"--{key}")) and option.is_flag:
        has_value = flag.words and flag.words[0].lower() in ("true", "false")
        is_on = flag.words.pop(0).lower() == "true" if has_value else True
        if key.startswith("no_"):
            key, is_on = key.removeprefix("no_"), not is_on
        flag.words.insert(0, json.dumps(is_on))
    elif not flag.words:
        raise InputError(f"{flag.spelling} needs a value.")
    flag.spelling, flag.option, flag.keys = "--stage-overrides", options["--stage-overrides"], [stage, key, *flag.keys]
