"""What the docs name exists, what exists is named, and the links lead somewhere."""

import dataclasses
import functools
import os
import re

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

import diptych
import manual
from diptych.cli import app
from diptych.config.options import Options

LINKING_PAGES = [*manual.PAGES, "CHANGELOG.md", "tests/fixtures/README.md"]
SOURCE_PATTERNS = "src/**/*.py", "examples/**/*.py", "tests/helpers/*.py", "Dockerfile", "Makefile", "deploy/*", ".ci/*"

DOCKERS_FLAGS = {"--entrypoint", "--shm-size", "--stop-timeout"}
NAMES_OF_OTHER_PROJECTS = {"detect_device_type", "PIC_NUM", "SSL_CERT_FILE"}
NAMES_OF_OTHER_PROJECTS |= {"enable_model_cpu_offload", "from_single_file", "load_lora_weights", "set_adapters"}
EXAMPLE_FAMILYS_FLAGS = {"--brightness"}
COMFYUIS_FLAGS = {"--disable-cuda-malloc"}


@functools.cache
def source():
    paths = [path for pattern in SOURCE_PATTERNS for path in manual.ROOT.glob(pattern)]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


@functools.cache
def commands():
    group = typer.main.get_command(app)
    return [group, *group.commands.values()]


def is_flag(flag):
    """Return whether some command knows a flag. It may still refuse the value, or the flag with a reason."""
    for command in commands():
        try:
            command.make_context(command.name, [flag, "1"])
        except Exception as error:
            if "No such option" in str(error):
                continue
        return True
    return False


def documented_metrics():
    return manual.first_column("docs/server.md", "Metrics")


def documented_timings():
    return manual.first_column("docs/usage.md", "Timings")


@pytest.mark.parametrize("page", LINKING_PAGES)
def test_links_and_anchors_resolve(page):
    broken = []
    for link in manual.links(page):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
        if not (manual.ROOT / target).exists() or (anchor and manual.anchors(target).count(anchor) != 1):
            broken.append(link)
    assert not broken


def test_the_readme_links_to_every_page():
    assert {*manual.PAGES} - {*manual.links("README.md")} == {"README.md"}


def test_the_pages_that_the_source_names_exist():
    assert {*re.findall(r"docs/[\w-]+\.md", source())} <= {*manual.PAGES}


@pytest.mark.parametrize("page", manual.PAGES)
def test_named_flags_exist(page):
    named = {*re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+(?![\w-])", " ".join(manual.code_spans(page)))}
    named -= DOCKERS_FLAGS | EXAMPLE_FAMILYS_FLAGS | COMFYUIS_FLAGS
    assert [flag for flag in sorted(named) if not is_flag(flag)] == []


def test_an_unknown_flag_is_noticed():
    assert not is_flag("--no-such-flag")


@pytest.mark.parametrize("page", manual.PAGES)
def test_named_identifiers_occur_in_the_source(page):
    """This covers the keys of replies, records and configs, and the variables of the environment."""
    named = {match[0] for span in manual.code_spans(page) if (match := re.match(r"[A-Za-z]\w*_\w+(?![\w/.])", span))}
    # The names of metrics and timings are put together, so the last test asks a server for them.
    named = {name.removeprefix("diptych_") if name.endswith("_total") else name for name in named}
    named -= {*documented_metrics(), *documented_timings()}
    known = {word.strip("_") for word in re.findall(r"\w+", source().lower())}
    assert sorted(name for name in named - NAMES_OF_OTHER_PROJECTS if name.lower().strip("_") not in known) == []


def test_the_tables_of_the_python_api_are_right():
    table = functools.partial(manual.first_column, "docs/usage.md")
    assert {*table("Request")} == {*diptych.Request.model_fields}
    assert {*table("Options")} <= {*Options.model_fields}
    assert {*table("Result")} == {field.name for field in dataclasses.fields(diptych.Result) if field.name[0] != "_"}
    assert all(hasattr(diptych.Engine, method.partition("(")[0]) for method in table("Python"))
    assert all(issubclass(getattr(diptych, name), diptych.DiptychError) for name in table("Errors"))


def test_every_option_is_documented():
    words = {word for page in manual.PAGES for word in re.findall(r"\w+", manual.read(page).replace("-", "_"))}
    assert not [name for name in Options.model_fields if not {name, f"__{name}"} & words]


def test_the_documented_routes_timings_and_metrics_are_served(server):
    documented = {*manual.first_column("docs/server.md", "Routes")}
    reply = server.client.images.generate(prompt="a red circle", response_format="url", extra_body={"steps": 1})
    assert {*documented_timings()} <= reply.timings.keys()
    for route in documented:
        method, path = route.split()
        status = server.http.request(method, reply.data[0].url if path.endswith("NAME") else path).status_code
        assert status == (200 if method == "GET" else 400), route

    families = text_string_to_metric_families(server.http.get("/metrics").text)
    served = {family.name + ("_total" if family.type == "counter" else "") for family in families}
    ours = {name for name in served if name.startswith("diptych_") and not name.endswith("_created")}
    assert {f"diptych_{name}" for name in documented_metrics()} == ours
