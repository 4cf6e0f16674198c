"""A missing system package is named: by the test that skips without it, and by the connector that needs it."""

import importlib.util

import pytest
import torch

import system_packages
from diptych import InputError
from diptych.parallel.connectors import CONNECTORS, network


@pytest.fixture
def bare_system(monkeypatch, tmp_path):
    """Simulate a machine with no programs, on which one of Mooncake's libraries is missing."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(network.SYSTEM_LIBRARIES, "mooncake", {"libabsent.so.1": "libabsent1"})


@pytest.mark.usefixtures("bare_system")
@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_test_skips_with_the_packages_name_and_fails_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="package chromium"):
        system_packages.require_program("chromium", "chromium")
    with pytest.raises(outcome, match="package util-linux"):
        system_packages.require_network_namespace()
    with pytest.raises(outcome, match="packages libabsent1"):
        system_packages.require_connector_libraries("mooncake")


@pytest.mark.usefixtures("bare_system")
@pytest.mark.parametrize(
    ("installed", "advice"),
    [(True, r"\. The system lacks libabsent.so.1; on Debian, install libabsent1.$"), (False, "Install the extra")],
)
def test_mooncake_advises_its_extra_only_if_that_is_missing(installed, advice, monkeypatch):
    def fail(module):
        raise ImportError("it cannot be loaded")

    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", fail)
        patch.setattr(importlib.util, "find_spec", lambda name: object() if installed else None)
        with pytest.raises(InputError, match=advice):
            CONNECTORS["mooncake"](torch.device("cpu"), {"host": "127.0.0.1"}, 1)
