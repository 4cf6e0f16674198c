"""From what the user gave to a deployment."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from diptych.config import devices, stages
from diptych.config.advice import advise
from diptych.config.deployment import Deployment, ResolvedOption, Stage
from diptych.config.layer import OF_THE_CALL, ConfigEntries, ConfigSources
from diptych.config.notes import Notes
from diptych.config.options import LOSSY, Options, Phase
from diptych.config.precedence import AR_TENSOR, DENOISE_ONLY, TENSOR, as_options, check, weigh, weigh_sampling
from diptych.config.sources import gather
from diptych.errors import InputError

_TEXT_MODES = ("image-to-text", "text-to-text")


def resolve(given: Mapping[str, Any], writes: bool = True) -> Deployment:
    """`given` holds only what the user gave; None never takes part. Unless the model `writes`, stage 0 denoises."""
    notes = Notes()
    sources = gather(given, writes, notes)
    planned = _plan(sources, notes)
    lists = devices.assign(list(planned.values()), notes)
    sampling = weigh_sampling(sources.layers, notes)

    placed, settings, running = [], {}, {}
    for (role, entries), own in itertools.zip_longest(planned.items(), lists or ()):
        options = as_options({name: entry for name, entry in entries.items() if name != "devices"})
        placed.append(Stage(role, options, own))
        for phase in [role] if role else list(sampling):
            running[phase] = entries | sampling[phase]
            settings[phase] = _settings(phase, running[phase], own)
    advise(running, notes)
    defaults = {phase: {name: entry.value for name, entry in sampling[phase].items()} for phase in running}
    return Deployment(placed, settings, defaults, notes.warnings())


def _plan(sources: ConfigSources, notes: Notes) -> dict[Phase | None, ConfigEntries]:
    ar, denoise = weigh(sources.layers, notes).values()
    mode, paints = ar.get("mode"), list(sources.stages.values()) != ["ar"]
    if not paints or (mode and mode.value in _TEXT_MODES):
        ar = check(stages.only_writing(ar, denoise, notes))
        if mode and mode.value not in _TEXT_MODES:
            raise InputError(
                f"{mode} paints, but the file has only an AR stage. Add a diffusion stage, or drop the file."
            )
        return {"ar": devices.fit(ar, notes)}

    denoise, ar = check(denoise), check(ar)
    if "connector" not in ar and stages.same_devices(ar, denoise) and not _spread(sources, ar, denoise):
        if not (reason := stages.difference(ar, denoise)):
            return {None: devices.fit(stages.join(ar, denoise, notes), notes)}
        notes.warn(f"The stages run apart, because of {reason}. Give them the same settings to run them as one.")
    for name in LOSSY:
        neutral = Options.model_fields[name].get_default(call_default_factory=True)
        if name in ar and ar[name].value not in (neutral, denoise[name].value if name in denoise else neutral):
            notes.warn(f"{ar[name]} has no effect on the AR stage; give it to the one that denoises.")
    return dict(zip(("ar", "denoise"), devices.fit_apart(ar, denoise, notes), strict=True))


def _spread(sources: ConfigSources, ar: ConfigEntries, denoise: ConfigEntries) -> bool:
    """Whether a file's stages had devices of their own, and the list that replaces theirs has enough for that."""
    own = {layer.phase: layer.options["devices"].value for layer in sources.layers if "devices" in layer.options}
    if "ar" not in own or "denoise" not in own or set(own["ar"]) & set(own["denoise"]):
        return False
    need = sum(stages.least_ranks(entries) or 1 for entries in (ar, denoise)) * stages.replicas(ar)
    return ar["devices"] is denoise["devices"] and len(ar["devices"].value) >= need


def _settings(phase: Phase, entries: ConfigEntries, lists: Sequence[Sequence[int]] | None) -> dict[str, ResolvedOption]:
    settings = {
        name: ResolvedOption(field.get_default(call_default_factory=True), "default")
        for name, field in Options.model_fields.items()
        if name not in OF_THE_CALL
    }
    settings |= {name: ResolvedOption(entry.value, entry.source) for name, entry in entries.items()}
    listed = None if lists is None else [device for replica in lists for device in replica]
    settings["devices"] = settings["devices"]._replace(value=listed)
    writing = settings.pop(AR_TENSOR)
    if phase == "ar":
        if writing.value:
            settings[TENSOR] = writing
        elif "gpus" in entries and devices.ranks(entries) != settings[TENSOR].value:
            settings[TENSOR] = ResolvedOption(None, "default")  # it is chosen to fill the devices
        for name in DENOISE_ONLY:
            del settings[name]
    return {
        name: ResolvedOption(to_jsonable_python(value, fallback=str), source)
        for name, (value, source) in settings.items()
    }
