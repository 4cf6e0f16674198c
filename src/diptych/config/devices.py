"""Degrees, `gpus` and device lists describe one thing. Where they disagree, the weaker follows the stronger."""

import itertools
from collections.abc import Sequence

from diptych.config.layer import OPTION, STAGE_CONFIGS, ConfigEntries, ConfigEntry
from diptych.config.notes import Notes
from diptych.config.options import DEGREES, DENOISE_DEGREES
from diptych.config.precedence import AR_TENSOR, overrule
from diptych.config.stages import least_ranks, replicas
from diptych.errors import InputError

_SIZES = (*DEGREES, "gpus", "data_parallel_size")


def fit(entries: ConfigEntries, notes: Notes) -> ConfigEntries:
    """One stage's options, with `gpus` counting the ranks of one replica."""
    entries = dict(entries)
    _keep_listed(entries, notes)
    if gpus := entries.get("gpus"):
        _fit_gpus(entries, gpus, notes)
    elif (devices := entries.get("devices")) and not any(name in entries for name in DENOISE_DEGREES):
        each = len(devices.value) // replicas(entries)
        if each > 1 and each % (least_ranks(entries) or 1) == 0:
            entries["gpus"] = devices._replace(value=each)
    if sizes := [entries[name] for name in (*DENOISE_DEGREES, "gpus") if name in entries]:
        strongest, count = max(sizes, key=_strength), ranks(entries)
        for name in (AR_TENSOR, "vae_patch_parallel_size"):
            if (entry := entries.get(name)) and count % entry.value and entry.strength < strongest.strength:
                entries[name] = strongest._replace(key=name, value=count)
                notes.warn(f"{entry} becomes {count}, to divide the ranks that there are with {strongest}.")
    return entries


def ranks(entries: ConfigEntries) -> int:
    return entries["gpus"].value if "gpus" in entries else least_ranks(entries) or 1


def fit_apart(ar: ConfigEntries, denoise: ConfigEntries, notes: Notes) -> list[ConfigEntries]:
    """`gpus` and `devices` that were given for the whole count over both stages."""
    stages = [dict(ar), dict(denoise)]
    gpus, devices = (_common(stages, name) for name in ("gpus", "devices"))
    if not gpus and not devices:
        return [fit(stage, notes) for stage in stages]
    if gpus and not devices:
        lists = assign([fit(stage, Notes()) for stage in stages], Notes())
        if lists and len({device for stage in lists for replica in stage for device in replica}) == gpus.value:
            return [fit(stage, notes) for stage in stages]
        named = [stage[name] for stage in stages for name in ("devices", *DENOISE_DEGREES) if name in stage]
        if lists and (firm := max(named, key=_strength)).strength >= STAGE_CONFIGS > gpus.strength:
            overrule(gpus, firm, notes)
            return [fit(stage, notes) for stage in stages]

    if gpus and devices and len(devices.value) < gpus.value:
        raise InputError(f"{gpus} needs {gpus.value} devices, but there is {devices}. List them all, or leave it out.")
    whole, copies = gpus or devices, replicas(ar)
    assert whole
    each = _per_replica(gpus, copies) if gpus else max(len(whole.value) // copies, 1)
    counts, shared = _divide(stages, each, whole, bool(gpus))
    for stage, count in zip(stages, counts, strict=True):
        if "gpus" not in stage and count != (least_ranks(stage) or 1):
            stage["gpus"] = whole._replace(key="gpus", value=count * copies)
    if devices or shared:
        pool = devices.value if devices else tuple(range(each * copies))
        start = 0 if shared else counts[0] * copies
        for stage, own in zip(stages, (pool[: counts[0] * copies], pool[start:]), strict=True):
            if devices or "devices" not in stage or stage["devices"].strength < whole.strength:
                stage["devices"] = (devices or whole)._replace(key="devices", value=own)
    return [fit(stage, notes) for stage in stages]


def assign(stages: Sequence[ConfigEntries], notes: Notes) -> list[list[list[int]]] | None:
    """For each stage, each replica's devices. None if the user named none."""
    if not any("devices" in stage for stage in stages):
        return None
    needs = [ranks(stage) * replicas(stage) for stage in stages]
    kept = [
        list(stage["devices"].value[:need]) if "devices" in stage else []
        for stage, need in zip(stages, needs, strict=True)
    ]
    lists = []
    for stage, need, own in zip(stages, needs, kept, strict=True):
        taken = {device for devices in kept for device in devices}
        free = (device for device in itertools.count(max(own, default=0)) if device not in taken)
        own.extend(itertools.islice(free, need - len(own)))
        lists.append([own[start : start + ranks(stage)] for start in range(0, need, ranks(stage))])
        if devices := stage.get("devices"):
            _judge(devices, stage, lists[-1], notes)
    return lists


def _judge(devices: ConfigEntry, stage: ConfigEntries, lists: list[list[int]], notes: Notes) -> None:
    used = [device for replica in lists for device in replica]
    sizes = [stage[name] for name in _SIZES if name in stage]
    because = " and ".join(dict.fromkeys(map(str, [size for size in sizes if size.value > 1] or sizes))) or "no degree"
    listed = ",".join(map(str, used))
    if len(used) < len(devices.value):
        notes.warn(f"With {because}, the stage uses only the first of {devices}: {listed}.")
    elif len(used) > len(devices.value):
        if max(map(_strength, sizes), default=0) <= devices.strength:
            raise InputError(
                f"With {because}, the stage needs {len(used)} devices, but there is {devices}. List {len(used)}, or "
                "lower the degrees. Both stages have the same number of replicas."
            )
        notes.warn(f"With {because}, the stage needs more than {devices}, and uses {listed}.")
    if any(len(set(replica)) < len(replica) for replica in lists):
        raise InputError(f"{devices} names a device twice. To try all ranks on one GPU, pass device='cuda:0' instead.")


def _strength(entry: ConfigEntry) -> float:
    return entry.strength


def _common(stages: Sequence[ConfigEntries], name: str) -> ConfigEntry | None:
    """Take out the entry that was given for the whole. Devices are a stage's if the other has its own."""
    one, other = (stage.get(name) for stage in stages)
    options = (entry for entry in (one, other) if entry and entry.strength == OPTION and name == "gpus")
    whole = one if one is other else next(options, None)
    for stage in stages:
        if stage.get(name) is whole:
            stage.pop(name, None)
    return whole


def _keep_listed(entries: ConfigEntries, notes: Notes) -> None:
    """The devices of a stage_configs_path file overrule options that would need more."""
    devices = entries.get("devices")
    if not devices or devices.strength < STAGE_CONFIGS:
        return
    for name in reversed(_SIZES):
        need = max(entries["gpus"].value if "gpus" in entries else 1, (least_ranks(entries) or 1) * replicas(entries))
        entry = entries.get(name)
        if need > len(devices.value) and entry and entry.strength < STAGE_CONFIGS and entry.value > 1:
            if name == "data_parallel_size":
                raise InputError(f"{entry} needs {need} devices, but there is {devices}. List them all in the file.")
            overrule(entries.pop(name), devices, notes)


def _per_replica(gpus: ConfigEntry, copies: int) -> int:
    if gpus.value % copies:
        raise InputError(f"{gpus} counts the devices of all replicas, so data_parallel_size={copies} should divide it.")
    return gpus.value // copies


def _fit_gpus(entries: ConfigEntries, gpus: ConfigEntry, notes: Notes) -> None:
    """If they are equally strong, the engine says which degrees would work."""
    copies = entries.get("data_parallel_size")
    each = gpus.value if copies and gpus.strength < OPTION <= copies.strength else _per_replica(gpus, replicas(entries))
    entries["gpus"] = gpus._replace(value=each)
    degrees = {name: entries[name] for name in DENOISE_DEGREES if name in entries}
    least = least_ranks(degrees) or 1
    firm = max(degrees.values(), key=_strength, default=gpus)
    room = not {"ulysses_degree", "ring_degree", "tensor_parallel_size"} <= degrees.keys()
    if each == least or (each % least == 0 and room):
        return
    weaker = [name for name, entry in degrees.items() if entry.strength < gpus.strength]
    for name in weaker:
        notes.warn(f"{entries.pop(name)} gives way to {gpus}, for which the degrees are chosen anew.")
    if not weaker and firm.strength > gpus.strength:
        del entries["gpus"]
        notes.warn(f"{gpus} is overruled by {firm}, as the degrees multiply to another number.")


def _divide(stages: Sequence[ConfigEntries], total: int, whole: ConfigEntry, fill: bool) -> tuple[list[int], bool]:
    """Each stage's ranks out of one replica's `total`, and whether they have to share devices."""
    stated = [stage["gpus"].value // replicas(stage) if "gpus" in stage else least_ranks(stage) for stage in stages]
    one, other = (count or 1 for count in stated)
    if one + other <= total:
        if stated[0] is None:
            one = total - other if stated[1] else total // 2
        if stated[1] is None or (fill and (total - one) % other == 0):
            other = total - one
        if not fill or one + other == total:
            return [one, other], False
    weaker = all(stage[name].strength < whole.strength for stage in stages for name in DEGREES if name in stage)
    if max(one, other) == total or (max(one, other) < total and not fill):
        return [one, other], True
    if fill and weaker:
        return [max(total // 2, 1), total - total // 2], total == 1
    raise InputError(
        f"{whole} counts over both stages, whose degrees need {one} and {other} devices for each replica. Give "
        f"{(one + other) * replicas(stages[0])}, or leave it out."
    )
