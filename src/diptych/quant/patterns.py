"""The patterns of the option `ignored_layers`."""

import fnmatch
import re
from collections.abc import Collection, Iterable

from diptych.errors import InputError
from diptych.utils.validation import suggest

# vLLM's names for the layers that it fuses, with one layer of each in the published checkpoints.
_FUSED = {"to_qkv": "to_q", "qkv": "to_q", "qkv_proj": "q_proj", "w13": "w1", "gate_up_proj": "gate_proj"}


def match_layers(patterns: Iterable[str], layers: Collection[str]) -> list[str]:
    """Return the `layers` that any pattern names. A pattern that names none is an error.

    A pattern is a run of whole parts of a dotted name, such as "layers.0" or "to_out", and may have the wildcards of
    a shell. After "re:" it is a regular expression that must match from the name's start, as in vLLM.
    """
    matched = []
    for pattern in patterns:
        parent, dot, last = (pattern := pattern.strip().removesuffix(".weight")).rpartition(".")
        found = _matching(pattern, layers) or _matching(f"{parent}{dot}{_FUSED.get(last, last)}", layers)
        if not found:
            parts = {part for layer in layers for part in layer.split(".") if not part.isdigit()}
            raise InputError(
                f"ignored_layers has {pattern!r}, which matches no layer of the model. Layers have names such as "
                f"{max(layers, key=lambda layer: 'layers.0.' in layer or 'blocks.0.' in layer)}; {suggest(last, parts)}"
            )
        matched += found
    return matched


def _matching(pattern: str, layers: Iterable[str]) -> list[str]:
    if not pattern.startswith("re:"):
        expression = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*"))
        return [layer for layer in layers if expression.match(f".{layer}.")]
    try:
        expression = re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise InputError(f"ignored_layers has {pattern!r}, which is not a valid regular expression: {error}.") from None
    return [layer for layer in layers if expression.match(layer)]
