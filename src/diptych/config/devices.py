"""Reconciles a stage's parallel degrees, its `gpus` and its `devices`.

All three describe how many devices the stage has. Where they disagree, the entry of lower priority gives way.
"""

import itertools
import operator
import os
from collections.abc import Sequence

from diptych.config.documents import WarningLog
from diptych.config.layer import OPTION, STAGE_CONFIGS, ConfigEntries, ConfigEntry
from diptych.config.options import DEGREES, DENOISE_DEGREES
from diptych.config.precedence import AR_TP_SIZE, PP_PARTITION, PP_SIZE, as_options, check_options, warn_overruled
from diptych.config.stages import min_ranks, names_degrees, replicas
from diptych.errors import InputError

_SIZE_OPTIONS = (*DEGREES, "gpus", "data_parallel_size")
_PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"
_priority = operator.attrgetter("priority")


def fit(entries: ConfigEntries, log: WarningLog) -> ConfigEntries:
    """Return one stage's options with their sizes reconciled, and with `gpus` counting the ranks of one replica."""
    entries = dict(entries)
    _fit_to_listed_devices(entries, log)
    if gpus := entries.get("gpus"):
        _fit_gpus(entries, gpus, log)
    elif (devices := entries.get("devices")) and not names_degrees(entries):
        per_replica = len(devices.value) // replicas(entries)
        if per_replica > 1 and per_replica % (min_ranks(entries) or 1) == 0:
            entries["gpus"] = devices._replace(value=per_replica)
    if "gpus" in entries or names_degrees(entries):
        sizes = [entries[name] for name in (*DENOISE_DEGREES, "gpus") if name in entries]
        highest, count = max(sizes, key=_priority), ranks(entries)
        for name in (AR_TP_SIZE, "vae_patch_parallel_size"):
            if (entry := entries.get(name)) and count % entry.value and entry.priority < highest.priority:
                entries[name] = highest._replace(key=name, value=count)
                log.warn(f"{entry} becomes {count}, because it must divide the number of ranks given by {highest}.")
    _fit_partition(entries, log)
    return entries


def ranks(entries: ConfigEntries) -> int:
    """Return the number of ranks in one replica of a stage that `fit` has reconciled."""
    return entries["gpus"].value if "gpus" in entries else min_ranks(entries) or 1


def fit_disaggregated(ar: ConfigEntries, denoise: ConfigEntries, log: WarningLog) -> list[ConfigEntries]:
    """Reconcile two separate stages. `gpus` and `devices` that were given for neither in particular cover both."""
    stages = [dict(ar), dict(denoise)]
    gpus, devices = (_pop_shared_entry(stages, name) for name in ("gpus", "devices"))
    if not gpus and not devices:
        return [fit(stage, log) for stage in stages]
    if gpus and not devices:
        device_lists = assign([fit(stage, WarningLog()) for stage in stages], WarningLog())
        used = {device for stage in device_lists or () for replica in stage for device in replica}
        if len(used) == gpus.value:
            return [fit(stage, log) for stage in stages]
        named = [stage[name] for stage in stages for name in ("devices", *DENOISE_DEGREES) if name in stage]
        highest = max(named, key=_priority, default=gpus)
        if device_lists and highest.priority >= STAGE_CONFIGS > gpus.priority:
            warn_overruled(gpus, highest, log)
            return [fit(stage, log) for stage in stages]

    if gpus and devices and len(devices.value) < gpus.value:
        raise InputError(f"{gpus} needs {gpus.value} devices, but there is {devices}. List them all, or leave it out.")
    overall, num_replicas = gpus or devices, replicas(ar)
    assert overall
    per_replica = _per_replica(gpus, num_replicas) if gpus else max(len(overall.value) // num_replicas, 1)
    counts, shared = _split_between_stages(stages, per_replica, overall, bool(gpus))
    for stage, count in zip(stages, counts, strict=True):
        if "gpus" not in stage and count != (min_ranks(stage) or 1):
            stage["gpus"] = overall._replace(key="gpus", value=count * num_replicas)
    if devices or shared:
        pool = devices.value if devices else tuple(range(per_replica * num_replicas))
        start = 0 if shared else counts[0] * num_replicas
        for stage, stage_devices in zip(stages, (pool[: counts[0] * num_replicas], pool[start:]), strict=True):
            if devices or "devices" not in stage or stage["devices"].priority < overall.priority:
                stage["devices"] = (devices or overall)._replace(key="devices", value=stage_devices)
    return [fit(stage, log) for stage in stages]


def assign(stages: Sequence[ConfigEntries], log: WarningLog) -> list[list[list[int]]] | None:
    """Return the devices of each replica of each stage, or None if the user listed no devices.

    A list that is too short is continued with the next devices that no stage uses.
    """
    if not any("devices" in stage for stage in stages):
        return None
    needs = [ranks(stage) * replicas(stage) for stage in stages]
    listed_devices = [
        list(stage["devices"].value[:need]) if "devices" in stage else []
        for stage, need in zip(stages, needs, strict=True)
    ]
    device_lists = []
    for stage, need, stage_devices in zip(stages, needs, listed_devices, strict=True):
        taken = {device for devices in listed_devices for device in devices}
        free = (device for device in itertools.count(max(stage_devices, default=0)) if device not in taken)
        stage_devices.extend(itertools.islice(free, need - len(stage_devices)))
        device_lists.append([stage_devices[start : start + ranks(stage)] for start in range(0, need, ranks(stage))])
        if devices := stage.get("devices"):
            _check_device_list(devices, stage, device_lists[-1], log)
    return device_lists


def _check_device_list(
    devices: ConfigEntry, stage: ConfigEntries, device_lists: list[list[int]], log: WarningLog
) -> None:
    """Warn or fail if the stage uses fewer or more devices than the user listed, or one of them twice."""
    used = [device for replica in device_lists for device in replica]
    sizes = [stage[name] for name in _SIZE_OPTIONS if name in stage]
    relevant = [size for size in sizes if size.value > 1] or sizes
    reason = " and ".join(dict.fromkeys(map(str, relevant))) or "no parallel degree"
    listed = ",".join(map(str, used))
    if len(used) < len(devices.value):
        log.warn(f"With {reason}, the stage uses only the first of {devices}: {listed}.")
    elif len(used) > len(devices.value):
        if max(map(_priority, sizes), default=0) <= devices.priority:
            raise InputError(
                f"With {reason}, the stage needs {len(used)} devices, but there is {devices}. List {len(used)}, or "
                "lower the degrees. Both stages have the same number of replicas."
            )
        log.warn(f"With {reason}, the stage needs more than {devices}, and uses {listed}.")
    if any(len(set(replica)) < len(replica) for replica in device_lists):
        raise InputError(f"{devices} names a device twice. To try all ranks on one GPU, pass device='cuda:0' instead.")


def _pop_shared_entry(stages: Sequence[ConfigEntries], name: str) -> ConfigEntry | None:
    """Remove and return the entry that was given for both stages together, if there is one.

    A device list belongs to one stage if the other stage has a list of its own.
    """
    one, other = (stage.get(name) for stage in stages)
    options = (entry for entry in (one, other) if entry and entry.priority == OPTION and name == "gpus")
    overall = one if one is other else next(options, None)
    for stage in stages:
        if stage.get(name) is overall:
            stage.pop(name, None)
    return overall


def _fit_to_listed_devices(entries: ConfigEntries, log: WarningLog) -> None:
    """Drop the options that would need more devices than a `stage_configs_path` file lists."""
    devices = entries.get("devices")
    if not devices or devices.priority < STAGE_CONFIGS:
        return
    for name in reversed(_SIZE_OPTIONS):
        gpus = entries["gpus"].value if "gpus" in entries else 1
        need = max(gpus, (min_ranks(entries) or 1) * replicas(entries))
        entry = entries.get(name)
        if need > len(devices.value) and entry and entry.priority < STAGE_CONFIGS and entry.value > 1:
            if name == "data_parallel_size":
                raise InputError(f"{entry} needs {need} devices, but there is {devices}. List them all in the file.")
            warn_overruled(entries.pop(name), devices, log)


def _fit_partition(entries: ConfigEntries, log: WarningLog) -> None:
    """Drop a partition of the layers whose pipeline has been replaced. Without a partition, take vLLM's variable."""
    size, partition = entries.get(PP_SIZE), entries.get(PP_PARTITION)
    if partition and (not size or (size.value != len(partition.value) and size.priority > partition.priority)):
        log.warn(f"{entries.pop(PP_PARTITION)} has no effect: it is for a pipeline of another size.")
    elif not partition and size and size.value > 1 and (variable := os.environ.get(_PARTITION_VARIABLE)):
        entry = ConfigEntry(_PARTITION_VARIABLE, variable, "environment", size.priority)
        layers = as_options(check_options({PP_PARTITION: entry})).pipeline_layer_partition or ()
        if len(layers) == size.value:
            entries[PP_PARTITION] = entry._replace(value=layers)
        else:
            log.warn(f"{entry} has no effect on a stage with {size}.")


def _per_replica(gpus: ConfigEntry, num_replicas: int) -> int:
    if gpus.value % num_replicas:
        raise InputError(
            f"{gpus} counts the devices of all replicas, so data_parallel_size={num_replicas} should divide it."
        )
    return gpus.value // num_replicas


def _fit_gpus(entries: ConfigEntries, gpus: ConfigEntry, log: WarningLog) -> None:
    """Make `gpus` count one replica, and drop either it or the degrees if they contradict each other.

    At equal priority both stay, and the engine's error then says which degrees would work.
    """
    num_replicas = entries.get("data_parallel_size")
    if num_replicas and gpus.priority < OPTION <= num_replicas.priority:
        per_replica = gpus.value  # the file that gave the count knew nothing of the replicas
    else:
        per_replica = _per_replica(gpus, replicas(entries))
    entries["gpus"] = gpus._replace(value=per_replica)
    degrees = {name: entries[name] for name in DENOISE_DEGREES if name in entries}
    needed = min_ranks(degrees) or 1
    highest = max(degrees.values(), key=_priority, default=gpus)
    has_free_degree = not {"ulysses_degree", "ring_degree", "tensor_parallel_size"} <= degrees.keys()
    if per_replica == needed or (per_replica % needed == 0 and has_free_degree):
        return
    outranked = [name for name, entry in degrees.items() if entry.priority < gpus.priority]
    for name in outranked:
        log.warn(f"{entries.pop(name)} gives way to {gpus}; the degrees are chosen again to fit it.")
    if not outranked and highest.priority > gpus.priority:
        del entries["gpus"]
        log.warn(f"{gpus} is overruled by {highest}, because the degrees multiply to another number.")


def _split_between_stages(
    stages: Sequence[ConfigEntries], total: int, overall: ConfigEntry, fill: bool
) -> tuple[list[int], bool]:
    """Return each stage's ranks out of one replica's `total`, and whether the stages must share devices.

    With `fill`, all of `total` must be used.
    """
    stated = [stage["gpus"].value // replicas(stage) if "gpus" in stage else min_ranks(stage) for stage in stages]
    ar, denoise = (count or 1 for count in stated)
    if ar + denoise <= total:
        if stated[0] is None:
            ar = total - denoise if stated[1] else total // 2
        if stated[1] is None or (fill and (total - ar) % denoise == 0):
            denoise = total - ar
        if not fill or ar + denoise == total:
            return [ar, denoise], False
    if max(ar, denoise) == total or (max(ar, denoise) < total and not fill):
        return [ar, denoise], True
    degrees = [stage[name] for stage in stages for name in DEGREES if name in stage]
    if fill and all(degree.priority < overall.priority for degree in degrees):
        return [max(total // 2, 1), total - total // 2], total == 1
    raise InputError(
        f"{overall} covers both stages, whose degrees need {ar} and {denoise} devices for each replica. Give "
        f"{(ar + denoise) * replicas(stages[0])}, or leave it out."
    )
