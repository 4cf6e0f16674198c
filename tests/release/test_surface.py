"""A program that was written against release 0.1.0 keeps working.

Each part of the public surface is described as JSON, and must hold all that the release's description holds. Adding is
fine. Run as a script, this module stores the description, which is only right with the release itself.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import json
import logging
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

import httpx
import pytest
import typer
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import diptych
import diptych.compat
from diptych.cli import app  # internal: follow it if it moves
from diptych.config.options import Options  # internal too: the keywords of Engine

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "fixtures" / "release-0.1.0" / "surface.json"

KEY = "a-key"
TEXT = {"prompt": "a red fox", "seed": 1, "temperature": 0, "max_new_tokens": 3}
IMAGE = TEXT | {"bot_task": "think", "height": 128, "width": 384, "num_inference_steps": 2}

PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__"}
INTERNAL_METHODS = {"given", "showing"}  # of compat's parameters, for Omni alone
TAGS = {"type", "object", "role", "code", "status", "finish_reason", "dtype", "output_format", "source"}
HEADERS = {"x-request-id", "x-seed", "x-warnings", "x-should-retry", "www-authenticate", "allow"}
BOUNDS = {"minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min}  # each with the tighter


def breaks(released, current, path=""):
    """Yield what `current` lacks or changes. Lists are sets that may grow, but `required` may only shrink."""
    if isinstance(released, dict) and isinstance(current, dict):
        for name, value in released.items():
            here = f"{path} > {name}" if path else name
            if name in BOUNDS:
                if BOUNDS[name](value, current.get(name, value)) != value:
                    yield f"{here} was {value} and is {current[name]}"
            elif name not in current:
                yield f"{here} is gone"
            elif name == "required":
                yield from (f"{here} now has {new}" for new in current[name] if new not in value)
            else:
                yield from breaks(value, current[name], here)
    elif isinstance(released, list) and isinstance(current, list):
        yield from (f"{path} no longer has {old!r}" for old in released if old not in current)
    elif released != current and not (path.startswith("default limits") and current > released):  # a limit may rise
        yield f"{path} was {released!r} and is {current!r}"


def signature(function):
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters["*" if parameter.kind is parameter.VAR_POSITIONAL else "**"] = []
            continue
        facts = parameters[parameter.name] = []
        facts += [f"position {position}"] * (parameter.kind is not parameter.KEYWORD_ONLY)
        facts += ["keyword"] * (parameter.kind is not parameter.POSITIONAL_ONLY)
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            facts.append(f"default {parameter.default!r}")
    kind = "coroutine" if inspect.iscoroutinefunction(function) else "plain"
    kind = "async generator" if inspect.isasyncgenfunction(function) else kind
    return {"call": kind, "parameters": parameters, "required": required}


def members(kind):
    found = {}
    for name in dir(kind):
        if name in PROTOCOLS:
            found[name] = {}
        elif not name.startswith("_") and name not in INTERNAL_METHODS:
            found[name] = signature(member) if inspect.isroutine(member := getattr(kind, name)) else {}
    if dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind):
            made = field.default_factory is not dataclasses.MISSING
            found[field.name] = {"default": repr(field.default_factory())} if made else {}
    return found


def constraints(schema):
    """Return the types, choices and bounds of a JSON schema, over all its alternatives."""
    found = {}
    for part in schema.get("anyOf", [schema]):
        found |= {name: part[name] for name in BOUNDS if name in part}
        found.setdefault("types", []).extend([part["type"]] if "type" in part else [])
        if "enum" in part or "const" in part:
            found.setdefault("choices", []).extend(part.get("enum") or [part["const"]])
    return found


def inlined(schema, document):
    if isinstance(schema, list):
        return [inlined(part, document) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        schema = functools.reduce(dict.get, schema["$ref"].split("/")[1:], document) | schema
    return {name: inlined(value, document) for name, value in schema.items() if name != "$ref"}


def fields(model):
    schema = model.model_json_schema()
    found = {name: constraints(field) for name, field in inlined(schema["properties"], schema).items()}
    for name, field in model.model_fields.items():
        found[name]["default"] = repr(field.get_default(call_default_factory=True))
    return {"fields": found, "required": schema.get("required", [])}


def exported(value):
    if value is diptych.Request:
        return fields(value) | {"members": [name for name in dir(value) if re.match("model_(copy|dump|val)", name)]}
    if inspect.isclass(value) and issubclass(value, BaseException):
        return {"bases": [base.__name__ for base in value.__mro__[1:-1]]}
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return {member.name: member.value for member in value}
    if inspect.isclass(value):
        return signature(value) | {"members": members(value)}
    if inspect.isroutine(value):
        return signature(value)
    if isinstance(value, logging.Logger):
        return {"logger": value.name}
    if isinstance(value, dict):
        return {name: repr(item) for name, item in value.items()}
    if isinstance(value, int):
        return value
    return {"members": members(type(value))} if type(value).__module__.startswith("diptych") else {}


def shape(*values):
    """Return the path of every key in some JSON values, with its types; for a tag, with its values."""
    found = {}

    def walk(value, path, name):
        kind = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}
        if path:
            seen = found.setdefault(path, [])
            fact = f"= {value}" if name in TAGS and isinstance(value, str) else kind.get(type(value))
            seen += [fact] * (fact is not None and fact not in seen)
        if isinstance(value, dict):
            for key, item in value.items():
                walk(item, f"{path}.{key}" if path else key, key)
        elif isinstance(value, list):
            for item in value:
                walk(item, f"{path}[]", name)

    for value in values:
        walk(json.loads(json.dumps(value)), "", "")
    return found


def describe_exports():
    modules = diptych, diptych.compat
    return {module.__name__: {name: exported(getattr(module, name)) for name in module.__all__} for module in modules}


def describe_options():
    return fields(Options)


def describe_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return {"name": project["name"], "scripts": [*project["scripts"]], "extras": [*project["optional-dependencies"]]}


def describe_commands():
    group, found = typer.main.get_command(app), {}
    for name, command in group.commands.items():
        context = command.context_class(command, parent=group.context_class(group, **group.context_settings))
        flags, arguments, required = {}, {}, []
        for parameter in command.get_params(context):
            metavar = parameter.metavar or ""
            facts = [f"choice {choice}" for choice in re.findall(r"[\w-]+", metavar)] if "|" in metavar else []
            facts += ["repeats"] * (parameter.multiple or parameter.nargs == -1)
            facts += [] if parameter.required else [f"default {parameter.default!r}"]
            if parameter.param_type_name == "argument":
                arguments[label := f"position {len(arguments)}"] = facts
            else:
                label = max(parameter.opts, key=len, default="")
                flags |= dict.fromkeys(parameter.opts, ("turns on" if parameter.is_flag else "takes a value", *facts))
                flags |= dict.fromkeys(parameter.secondary_opts, ("turns off",))
            required += [label] * parameter.required
        flags = {flag: list(facts) for flag, facts in sorted(flags.items())}
        found[name] = {"arguments": arguments, "required": required, "flags": flags}
    return found


def describe_json_output(model):
    def run(*arguments):
        outcome = CliRunner().invoke(app, [*map(str, arguments), "-m", str(model), "--device", "cpu", "--json"])
        assert outcome.stdout, outcome.exception
        return outcome

    with tempfile.TemporaryDirectory() as folder:
        requests = {"image": IMAGE, "text": TEXT | {"output": "text"}, "failure": {"prompt": "fox " * 30_000}}
        (prompts := Path(folder, "prompts.jsonl")).write_text("\n".join(map(json.dumps, requests.values())))
        outcome = run("generate", "-f", prompts, "-o", folder)
        found = {"files": sorted(path.name for path in Path(folder).glob("output*")), "exit status": outcome.exit_code}
    found |= {kind: shape(json.loads(line)) for kind, line in zip(requests, outcome.stdout.splitlines(), strict=True)}
    return {"generate": found, "plan": shape(json.loads(run("plan").stdout))}


def describe_results(model):
    def keys(result):
        return shape({"settings": result.settings, "timings": result.timings})

    with diptych.compat.Omni(model, device="cpu") as omni:
        with omni.engine.stream(diptych.Request(**IMAGE, partial_images=1)) as stream:
            events = list(stream)
        return {
            "image": keys(events[-1]),
            "text": keys(omni.engine.generate(diptych.Request(**TEXT, output="text"))),
            "stream": {"members": members(type(stream)), "events": sorted({type(event).__name__ for event in events})},
            "Omni": [name for name in dir(omni) if not name.startswith("_")],
        }


def reply(response):
    kind = response.headers["content-type"].partition(";")[0]
    found = {"status": response.status_code, "content type": kind, "headers": sorted(HEADERS & {*response.headers})}
    if kind == "application/json":
        found["body"] = shape(response.json())
    elif kind == "text/event-stream":
        frames = re.findall(r"^(?:event: (.*)\n)?data: (.*)$", response.text, re.MULTILINE)
        found["end"], events = frames.pop()[1], {}
        for name, data in frames:
            events.setdefault(name or "unnamed", []).append(json.loads(data))
        found["events"] = {name: shape(*chunks) for name, chunks in events.items()}
    return found


def describe_routes(http):
    document, found = http.get("/openapi.json").json(), {}
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = found[f"{method.upper()} {re.sub('{.*?}', '{}', path)}"] = {}
            for kind, content in inlined(operation.get("requestBody", {}), document).get("content", {}).items():
                route[kind] = {"fields": [*content["schema"]["properties"]], "required": content["schema"]["required"]}
    for path in ("/", "/docs", "/health", "/health/live", "/v1/models"):
        found[f"GET {path}"] = reply(http.get(path))
    found["GET /v1/models/{}"] = reply(http.get("/v1/models/tiny"))
    return found | {"default limits": http.get("/v1/models").json()["data"][0]["limits"]}


def describe_replies(http):
    generations, edits, chat = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
    Image.new("RGB", (384, 128), "red").save(file := io.BytesIO(), "PNG")
    upload, previews = {"image": ("red.png", file.getvalue())}, {"stream": True, "partial_images": 1}
    turns = {"prompt": None, "messages": [{"role": "user", "content": "a red fox"}]}
    one_step, usage = IMAGE | {"num_inference_steps": 1}, {"stream": True, "stream_options": {"include_usage": True}}
    responses = {
        "generation": http.post(generations, json=one_step | {"return_latents": True}),
        "generation, streamed": http.post(generations, json=IMAGE | previews),
        "generation, as a file": http.post(generations, json=one_step | {"response_format": "file"}),
        "edit": http.post(edits, data=one_step, files=upload),
        "edit, streamed": http.post(edits, data=one_step | {"stream": True}, files=upload),
        "edit, streamed with previews": http.post(edits, data=IMAGE | previews, files=upload),
        "chat text": http.post(chat, json=TEXT | turns),
        "chat text, streamed": http.post(chat, json=TEXT | turns | usage),
        "chat image": http.post(chat, json=one_step | turns | {"modalities": ["image"]}),
        "chat image, streamed": http.post(chat, json=IMAGE | turns | previews),
        "bad value": http.post(generations, json=IMAGE | {"seed": -2}),
        "over a limit": http.post(generations, json=IMAGE | {"n": 64}),
        "another model": http.post(generations, json=IMAGE | {"model": "other"}),
        "another model's card": http.get("/v1/models/other"),
        "edit without an image": http.post(edits, json=IMAGE),
        "wrong key": http.get("/v1/models", headers={"Authorization": "Bearer wrong"}),
        "wrong route": http.get("/v1/nothing"),
        "wrong method": http.get(generations),
        "deadline": http.post(generations, json=IMAGE | {"timeout": 1e-6}),
        "deadline, streamed": http.post(generations, json=IMAGE | {"timeout": 1e-6, "stream": True}),
        "deadline, streamed in chat": http.post(chat, json=TEXT | turns | {"timeout": 1e-6, "stream": True}),
    }
    metrics = {}  # after the requests, since a label appears only once it has been counted
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # the client library adds these unless it is told not to
                metric = metrics.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    metric["labels"][label] = sorted({*metric["labels"].get(label, ()), value})
    return {name: reply(response) for name, response in responses.items()} | {"metrics": metrics}


@contextlib.contextmanager
def tiny_model_and_server():
    """Yield the checkpoint, and a function that waits for its server and returns a client."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with tarfile.open(STORED.with_name("hunyuan-fp8.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        model, log = folder / "hunyuan-fp8", folder / "log"
        flags = ["--device", "cpu", "--port", "0", "--no-warmup", "--served-model-name", "tiny"]
        process = subprocess.Popen(
            [sys.executable, "-m", "diptych", "serve", model, *flags],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "DIPTYCH_API_KEY": KEY, "OMP_NUM_THREADS": "1"},
            stderr=stack.enter_context(log.open("w")),
        )
        stack.callback(process.wait)
        stack.callback(process.kill)

        def until(condition):
            deadline = time.monotonic() + 120
            while not (value := condition()):
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            return value

        @functools.cache
        def connect():
            url = until(lambda: re.search(r"(http://127\.0\.0\.1:\d+)\s", log.read_text()))[1]
            headers = {"Authorization": f"Bearer {KEY}"}
            http = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False))
            until(lambda: http.get("/health").status_code == 200)
            return http

        yield model, connect


PARTS = {
    "exports": lambda model, connect: describe_exports(),
    "options": lambda model, connect: describe_options(),
    "package": lambda model, connect: describe_package(),
    "commands": lambda model, connect: describe_commands(),
    "json_output": lambda model, connect: describe_json_output(model),
    "results": lambda model, connect: describe_results(model),
    "routes": lambda model, connect: describe_routes(connect()),
    "replies_and_metrics": lambda model, connect: describe_replies(connect()),
}


@pytest.fixture(scope="module")
def tiny():
    """The server starts while the parts that need none are checked."""
    with tiny_model_and_server() as found:
        yield found


@pytest.mark.parametrize("part", PARTS)
def test_all_that_the_release_offered_is_still_there(part, tiny):
    problems = list(breaks(json.loads(STORED.read_text(encoding="utf-8"))[part], PARTS[part](*tiny)))
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a: None, False),
        (lambda a, c=1: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, /, b=1: None, False),
        (lambda a, b: None, False),
        (lambda a, b=2: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_the_comparison_lets_only_additions_pass(later, compatible):
    assert (not list(breaks(signature(lambda a, b=1: None), signature(later)))) == compatible


def as_text(value, indent=""):
    """Return JSON with each short value on one line."""
    if not isinstance(value, dict) or len(indent) + len(json.dumps(value)) <= 90:
        return json.dumps(value)
    lines = [f"{indent} {json.dumps(name)}: {as_text(item, indent + ' ')}" for name, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    with tiny_model_and_server() as found:
        STORED.write_text(as_text({part: describe(*found) for part, describe in PARTS.items()}) + "\n")
