"""From a prompt inside one of HunyuanImage's two templates back to request fields.

    chat   <|startoftext|> [system "\\n\\n"] "User: " <img>... prompt "\\n\\nAssistant: " [<think>]
    plain  <|startoftext|> [system] <img>... [<think>] prompt

`<recaption>` can stand for `<think>`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from diptych.compat.hunyuan_template import ASSISTANT, IMAGE, NAMED, START, USER, marker
from diptych.errors import InputError

_OPENING = "<think>|<recaption>"
_CHAT = re.compile(rf"(?:|(.*?)\n\n){USER}((?:{IMAGE})*)(.*){ASSISTANT.rstrip()} ?(.*)", re.DOTALL)
_PLAIN = re.compile(rf"((?:{IMAGE})*)({_OPENING})?(.*)", re.DOTALL)


class Pieces(NamedTuple):
    system: str
    images: int
    prompt: str
    opening: str


def unwrap(fields: dict[str, Any], named: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, Any]:
    """Request fields without a template and without markers. `named` holds the checkpoint's system prompts."""
    fields, prompt = dict(fields), fields.get("prompt")
    if isinstance(own := fields.get("system_prompt"), str) and any(marker(name) in own for name in NAMED):
        del fields["system_prompt"]
        fields |= _system(own, named)
    if isinstance(prompt, str) and prompt.startswith(START):
        known = [*map(marker, NAMED), *named.values(), str(fields.get("system_prompt", ""))]
        images = fields.get("images", [])
        pieces = _split(prompt.removeprefix(START), known, bool(images))
        if pieces.images != len(images):
            raise InputError(
                f"The prompt has {pieces.images} {IMAGE} where images go, but multi_modal_data has {len(images)}; "
                "give one for each."
            )
        fields |= {"prompt": pieces.prompt, "bot_task": _task(pieces.opening, fields, warn)}
        if pieces.system.strip():
            fields |= _in_place_of(fields, _system(pieces.system, named), warn)
        elif "system_prompt" not in fields:
            fields.setdefault("use_system_prompt", "None")
    if any(marker(name) in str(fields.get("prompt")) for name in NAMED):
        raise InputError(
            f"The prompt holds get_system_prompt's marker out of place; put it right after {START} at the very "
            "start, or give a plain prompt and use_system_prompt."
        )
    return {name: value for name, value in fields.items() if value is not None}


def _split(text: str, known: list[str], has_images: bool) -> Pieces:
    """A known system prompt is skipped first, since it may itself speak of tags and roles."""
    lead = len(text) - len(text.lstrip())
    found = max((system.strip() for system in known if text.startswith(system.strip(), lead)), key=len, default="")
    head, rest = (text[: lead + len(found)], text[lead + len(found) :]) if found else ("", text)
    if chat := _CHAT.fullmatch(rest):
        more, images, prompt, opening = chat.groups("")
        if not re.fullmatch(f"({_OPENING})?", opening.strip()) or (ASSISTANT in prompt and f"\n\n{USER}" in prompt):
            raise InputError(
                "The wrapped prompt holds words of the assistant. Give earlier turns as 'messages', "
                "or a finished reasoning as 'reasoning', beside no template."
            )
        return Pieces(head + more, images.count(IMAGE), prompt, opening.strip())
    if IMAGE in rest and (has_images or not found):
        end = rest.index(IMAGE)
    elif found:
        end = len(rest) - len(rest.lstrip("\n"))
    else:
        end = max(0, *(rest.rfind(tag) for tag in _OPENING.split("|")))
    plain = _PLAIN.fullmatch(rest, end)
    assert plain is not None
    images, opening, prompt = plain.groups("")
    return Pieces(head + rest[:end], images.count(IMAGE), prompt, opening)


def _system(text: str, named: Mapping[str, str]) -> dict[str, Any]:
    for name in NAMED:
        if text.strip() == marker(name):
            return {"use_system_prompt": name}
        if marker(name) in text:
            if name not in named:
                raise InputError(f"The checkpoint has no system prompt {name}; give the text of your own.")
            text = text.replace(marker(name), named[name].strip())
    for name, published in named.items():
        if text.strip() == published.strip():
            return {"use_system_prompt": name}
    return {"use_system_prompt": "custom", "system_prompt": text}


def _in_place_of(fields: Mapping[str, Any], system: dict[str, Any], warn: Callable[[str], None]) -> dict[str, Any]:
    for name in ("use_system_prompt", "system_prompt"):
        if name in fields and fields[name] != "dynamic" and str(fields[name]).strip() != system.get(name, "").strip():
            warn(f"{name} has no effect: the wrapped prompt has another system prompt.")
    return {"system_prompt": None} | system


def _task(opening: str, fields: Mapping[str, Any], warn: Callable[[str], None]) -> str | None:
    """Before a picture, vLLM-Omni follows a thought with a recaption."""
    paints = fields.get("output", "image") == "image"
    fitting: tuple[str | None, ...] = {
        "": ("image", "auto") if paints else (None, "auto"),
        "<think>": ("think_recaption", "think") if paints else ("think", "think_recaption"),
        "<recaption>": ("recaption",),
    }[opening]
    task: str | None = fields.get("bot_task", fitting[0])
    if task not in fitting:
        warn(f"bot_task {task!r} takes the place of the wrapped prompt's {opening or 'lack of a tag'}.")
    return task
