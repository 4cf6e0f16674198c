"""vLLM-Omni's two YAML dialects: `stage_args`, and `stages` with `base_config`."""

import os
from collections.abc import Iterator
from pathlib import Path

from diptych.config import sampling
from diptych.config.dialects.vllm_omni_args import NESTS
from diptych.config.documents import ConfigSection, error_at, read_document
from diptych.config.layer import ConfigLayer, ConfigSources
from diptych.config.notes import Notes
from diptych.config.options import Phase
from diptych.utils.validation import suggest

LISTS = ("stages", "stage_args")
TOP_KEYS = (*LISTS, "base_config", "pipeline", "connectors", "edges", "platforms", "runtime", "modes")

_LINKS = ("input_connectors", "output_connectors")
_STAGE_KEYS = ("stage_id", "stage_type", "model_stage", *_LINKS)
_MERGED = ("default_sampling_params", "engine_args", "engine_extras", "runtime", "connectors", "platforms")
_FLOW = ("window_size", "max_inflight")
_PHASES: dict[str, Phase] = {"ar": "ar", "llm": "ar", "dit": "denoise", "diffusion": "denoise", "denoise": "denoise"}
_CONNECTORS = {
    "SharedMemoryConnector": "auto",
    "MooncakeTransferEngineConnector": "mooncake",
    "MooncakeStoreConnector": "mooncake",
    "MooncakeConnector": "mooncake",
    "NixlConnector": "nixl",
}
_PASSED = {"mooncake": ("host", "protocol", "device_name"), "nixl": ("host", "backends")}
_IDLE_EXTRAS = (
    *("zmq_port", "rpc_port", "memory_pool_size", "memory_pool_device", "shm_threshold_bytes", "role"),
    *("sender_host", "sender_zmq_port", "metadata_server", "master", "segment", "localbuf", "proto", "rdma"),
)


def read(document: ConfigSection, path: Path, strength: float, platform: str, notes: Notes) -> ConfigSources:
    document = _with_base(document, [path])
    if all(name in document for name in LISTS):
        raise error_at(document.where("stage_args"), "the file has both stages and stage_args; keep one.")
    top = ConfigLayer(None, strength, notes).read(document, TOP_KEYS)
    stages = _by_id(document)
    phases = _phases(stages, document)
    _read_flow(document, top)
    if "modes" in document:
        notes.idle("modes", document.where("modes"))

    layers = [top]
    own = document.section("platforms").section(platform)
    if own:
        layers.append(ConfigLayer(None, strength + 0.5, notes).read(own, ("stages",)))
    for extra, entries in ((0, stages), (0.5, _by_id(own))):
        for number, stage in entries.items():
            if number not in phases:
                raise error_at(stage.source, f"there is no stage {number}; the stages are {', '.join(phases)}.")
            layers.append(layer := ConfigLayer(phases[number], strength + extra, notes).read(stage, _STAGE_KEYS))
            for name, source in _links(stage):
                if len(phases) == 1:
                    notes.idle(name, source)
                else:
                    _read_connector(document, name, source, layer)
    return ConfigSources(layers, phases)


def _with_base(document: ConfigSection, chain: list[Path]) -> ConfigSection:
    if (name := document.pop("base_config", None)) is None:
        return document
    source, path = document.where("base_config"), chain[-1].parent / os.path.expanduser(str(name))
    if not os.path.isfile(path):
        raise error_at(source, f"base_config names {path}, which is no file; it is relative to the file that names it.")
    if any(path.resolve() == earlier.resolve() for earlier in chain):
        raise error_at(source, f"base_config goes in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    return _merge(_with_base(read_document(path), [*chain, path]), document)


def _merge(base: ConfigSection, child: ConfigSection, platforms: bool = False) -> ConfigSection:
    """The child's keys in place of the base's, also where the base has them nested."""
    merged = ConfigSection({}, child.source)
    for name, value in _without(base, {name for name in _flat(child) if name not in NESTS}).items():
        merged.put(name, value, base.where(name))
    for name, value in child.items():
        if value is None:
            continue
        if name in LISTS:
            stages = _by_id(base)
            for number, stage in _by_id(child).items():
                stages[number] = _merge(stages[number], stage) if number in stages else stage
            value = list(stages.values())
        elif name in _MERGED or platforms:
            value = _merge((merged if name in NESTS else base).section(name), child.section(name), name == "platforms")
        merged.put(name, value, child.where(name))
    return merged


def _flat(section: ConfigSection) -> Iterator[str]:
    for name, value in section.items():
        if name in NESTS:
            yield from _flat(section.section(name))
        elif value is not None:
            yield name


def _without(section: ConfigSection, names: set[str]) -> ConfigSection:
    kept = ConfigSection({}, section.source)
    for name, value in section.items():
        if name not in names:
            kept.put(name, _without(section.section(name), names) if name in NESTS else value, section.where(name))
    return kept


def _by_id(document: ConfigSection) -> dict[str, ConfigSection]:
    stages: dict[str, ConfigSection] = {}
    for stage in (stage for name in LISTS for stage in document.sections(name)):
        if stage.get("stage_id") is None:
            ConfigLayer(None, 0, Notes()).read(stage, _STAGE_KEYS)  # it may be misspelt
            raise error_at(stage.source, "this stage has no stage_id; number the stages from 0.")
        if stages.setdefault(str(stage["stage_id"]), stage) is not stage:
            raise error_at(stage.where("stage_id"), f"stage {stage['stage_id']} is given twice; keep one.")
    return dict(sorted(stages.items()))


def _phases(stages: dict[str, ConfigSection], document: ConfigSection) -> dict[str, Phase | None]:
    pipeline = str(document.get("pipeline") or "")
    if len(stages) > 2:
        raise error_at(
            list(stages.values())[2].source,
            "these models have at most two stages, one that writes and one that paints.",
        )
    stated = {number: _stated_phase(stage) for number, stage in stages.items()}
    if len(stages) == 2:
        (first, one), (second, other) = stated.items()
        if one and one == other:
            raise error_at(stages[second].source, f"both stages are {one}; for two of a kind use data_parallel_size.")
        return (
            {second: "ar", first: "denoise"} if one == "denoise" or other == "ar" else {first: "ar", second: "denoise"}
        )
    if pipeline in ("hunyuan_image_3_moe", "glm_image") and stages.keys() <= {"0", "1"} and not any(stated.values()):
        return {"0": "ar", "1": "denoise"}
    named = _PHASES.get(pipeline.rpartition("_")[2])
    if not stages:
        return {"0": "ar"} if named == "ar" else {"0": None} if named else {"0": "ar", "1": "denoise"}
    ((number, stage),) = stages.items()
    phase = stated[number] or named or ("ar" if _only_writes(stage) else "denoise")
    return {number: "ar" if phase == "ar" else None}


def _stated_phase(stage: ConfigSection) -> Phase | None:
    for section, key in ((stage.section("engine_args"), "model_stage"), (stage, "model_stage"), (stage, "stage_type")):
        if (value := section.get(key)) is not None:
            if (name := str(value).lower()) not in _PHASES:
                raise error_at(section.where(key), f"{key} is {value!r}; {suggest(name, _PHASES)}")
            return _PHASES[name]
    return None


def _only_writes(stage: ConfigSection) -> bool:
    if output := stage.get("final_output_type"):
        return bool(output == "text")
    defaults = stage.section("default_sampling_params")
    fields = sampling.translate(defaults, Notes()).keys() - {"seed"}
    return bool(defaults.keys() & {"max_tokens", "detokenize", "stop_token_ids"}) and fields <= sampling.AR_FIELDS


def _read_flow(document: ConfigSection, layer: ConfigLayer) -> None:
    runtime = document.section("runtime")
    runtime.allow(("enabled", "defaults", "edges", "connectors"))
    if "enabled" in runtime:
        layer.notes.idle("enabled", runtime.where("enabled"))
    for flow in (runtime.section("defaults"), *runtime.sections("edges"), *document.sections("edges")):
        flow.allow(("from", "to", *_FLOW))
        if "window_size" in flow:
            layer.notes.idle("window_size", flow.where("window_size"))
        if flow.get("max_inflight") != -1:
            layer.set("max_inflight", "max_inflight", flow.get("max_inflight"), flow.where("max_inflight"))


def _links(stage: ConfigSection) -> Iterator[tuple[str, str]]:
    """The connectors that a stage uses, and where it says so."""
    for links in map(stage.section, _LINKS):
        links.allow([f"{way}_stage_{number}" for way in ("from", "to") for number in range(3)])
        yield from ((str(name), links.where(key)) for key, name in links.items() if name is not None)


def _read_connector(document: ConfigSection, name: str, source: str, layer: ConfigLayer) -> None:
    declared = _merge(document.section("runtime").section("connectors"), document.section("connectors"))
    if name not in declared:
        advice = suggest(name, declared) if declared else "declare it under connectors."
        raise error_at(source, f"no connector is named {name!r}; {advice}")
    connector = declared.section(name)
    connector.allow(("name", "extra"))
    if connector.get("name") is None:
        raise error_at(declared.where(name), f"{name} has no name; give one of {', '.join(_CONNECTORS)}.")
    kind, extra = str(connector["name"]), connector.section("extra")
    layer.set("connector", "connector", _CONNECTORS.get(kind, kind), connector.where("name"))
    if kind not in _CONNECTORS:  # an error, unless an option names another
        return
    extra.allow({*_IDLE_EXTRAS, *_PASSED["mooncake"], *_PASSED["nixl"], "transfer_timeout_s"})
    config = {}
    for key, value in extra.items():
        if key == "transfer_timeout_s":
            layer.set("transfer_timeout", key, value, extra.where(key))
        elif key not in _PASSED.get(_CONNECTORS[kind], ()):
            layer.notes.idle(key, extra.where(key))
        elif value not in (None, "", "auto"):
            config[key] = value
    layer.set("connector_config", "extra", config or None, connector.where("extra"))
