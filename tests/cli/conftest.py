"""Fixtures for the tests of the command line."""

import sys
from types import SimpleNamespace

import pytest

from diptych.cli import main


@pytest.fixture
def diptych(models, tmp_path, monkeypatch, capsys):
    """Run a command in this process, in an empty folder; on tiny-instruct unless `model` says otherwise."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model="tiny-instruct"):
        extra = []
        if model:
            extra = ["--model", model if model == "no such model" else models(model), "--device", "cpu"]
            capsys.readouterr()  # making a pipeline prints progress
        monkeypatch.setattr(sys, "argv", ["diptych", *map(str, [*arguments, *extra])])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
