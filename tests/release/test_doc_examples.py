"""Runs the examples in the docs. Each page's blocks run in order, in a folder of their own.

A `python` block runs in this process. An `sh` block runs in bash, which hands each program that it would start back to
this process, so that torch is imported only once. Tiny checkpoints and the built-in model stand in for the published
models, and requests get small defaults. A command that is not known here fails the test.
"""

import contextlib
import csv
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from huggingface_hub import constants, snapshot_download

import diptych
import manual
import stand_ins
from diptych.cli import app, main
from servers import Server
from support import python
from system_packages import require_program

# These commands of ours cannot run in a quick test on a CPU, so only their flags are parsed.
ONLY_PARSED = {
    r"^bench\b": "it is for a GPU, and takes minutes",
    r"^doctor\b": "it starts a process for each check; tests/unit/test_doctor.py runs it",
}
NEEDS_SEVERAL_DEVICES = r"^generate .*--gpus"  # such a command is parsed, and then runs on one device

# Families are found once in a process, so tests/models/test_toy_family.py runs this page's commands in new ones.
INSTALLS_A_FAMILY = "docs/adding-a-family.md"

URL = "http://127.0.0.1:8000"
SMALL = {"0": {"height": 32, "width": 32, "num_inference_steps": 1, "max_new_tokens": 4}}  # defaults, by stage
SMALL["0"]["output_resolution"] = 64

# Bash finds only the programs in REAL_PROGRAMS. For any other, it leaves the arguments in a folder, names that folder
# on the descriptor $CALLS, and waits for the status.
REAL_PROGRAMS = ("cat", "mkfifo", "mktemp")
PRELUDE = """
set -euo pipefail
command_not_found_handle() {
    local call=$(mktemp -d) status
    printf '%s\\0' "$@" > "$call/arguments"
    mkfifo "$call/status"
    echo "$call" >&"$CALLS"
    read -r status < "$call/status"
    cat "$call/stdout"
    return "$status"
}
"""


def parse(*arguments):
    """Parse a command line of `diptych`, and raise if it has an unknown flag or a bad value."""
    group = typer.main.get_command(app)
    context = group.make_context("diptych", list(arguments))
    group.commands[arguments[0]].make_context(arguments[0], list(arguments[1:]), parent=context)


def is_excerpt(code):
    """Return whether a block quotes a file in examples/. A line of three dots marks a gap."""
    parts = [" ".join(part.split()) for part in re.split(r"^ *\.\.\.$", code, flags=re.MULTILINE)]
    files = [path for path in manual.ROOT.glob("examples/**/*") if path.suffix in (".py", ".toml")]
    texts = [" ".join(path.read_text(encoding="utf-8").split()) for path in files]
    return any(all(part in text for part in parts) for text in texts)


class Reader:
    """Follows one page in the working folder. Each method `run_NAME` is the program of that name."""

    def __init__(self, scratch, monkeypatch, stack):
        self.scratch, self.monkeypatch, self.stack = scratch, monkeypatch, stack
        self.variables = {}  # of Python blocks
        self.serve_flags, self.server = None, None
        for name in REAL_PROGRAMS:
            (scratch / name).symlink_to(shutil.which(name))

    def follow(self, block):
        match block.language:
            case "sh":
                self.shell(block)
            case "python" | "toml" if is_excerpt(block.code):
                pass  # the example's own tests run it
            case "python":
                self.python(block)
            case "json":
                assert [json.loads(f"{{{item}") for item in re.split(r"^\{", block.code, flags=re.MULTILINE)[1:]]
            case "csv":
                assert len({len(row) for row in csv.reader(io.StringIO(block.code))}) == 1
            case "nginx":
                pass  # tests/server/test_tenants.py runs it
            case "yaml":
                assert yaml.safe_load(block.code)
            case language:
                assert language == "text", f"{block.place}: no test runs a block in {language!r}"

    def python(self, block):
        code = block.code.replace(URL, self.url()) if URL in block.code else block.code
        if "litellm" not in code:
            exec(compile(code, block.place, "exec"), self.variables)
            return
        # Importing LiteLLM changes loggers and the environment, so it gets a process of its own.
        outcome = python("-c", f"import litellm_client\nlitellm_client.import_offline()\n{code}")
        assert outcome.returncode == 0, outcome.stderr

    def shell(self, block):
        reading, writing = os.pipe()
        environment = {"PATH": str(self.scratch), "TMPDIR": str(self.scratch), "CALLS": str(writing)}
        environment["DIPTYCH_API_KEY"] = "a-key"
        command = [shutil.which("bash"), "-c", PRELUDE + block.code]
        failures = []
        with subprocess.Popen(command, env=environment, pass_fds=[writing]) as bash, open(reading) as calls:
            os.close(writing)
            for line in calls:
                failures += self.answer(Path(line.strip()))
        if failures:
            raise failures[0]
        assert bash.returncode == 0, block.place

    def answer(self, call):
        """Run the program that bash waits for. Return its failure, if any, since bash must get a status first."""
        program, *arguments = (call / "arguments").read_text().split("\0")[:-1]
        failures = []
        try:
            with (call / "stdout").open("w") as stdout, contextlib.redirect_stdout(stdout):
                getattr(self, f"run_{program}")(*arguments)
        except BaseException as error:
            error.add_note(f"in the example: {shlex.join([program, *arguments])}")
            failures.append(error)
        (call / "status").write_text(f"{len(failures)}\n")
        return failures

    def url(self):
        """Start the server of the page's last `diptych serve`, if it is not running yet, and return its URL."""
        if self.server is None:
            flags = [*self.serve_flags, "--no-warmup", "--default-sampling-params", json.dumps(SMALL)]
            self.server = self.stack.enter_context(Server(*flags)).wait_until_ready()
        return self.server.url

    def run_diptych(self, *arguments):
        parse(*arguments)
        line, command = shlex.join(arguments), arguments[0]
        if any(re.search(pattern, line) for pattern in ONLY_PARSED):
            return
        if re.search(NEEDS_SEVERAL_DEVICES, line):
            position = arguments.index("--gpus")
            arguments = (*arguments[:position], *arguments[position + 2 :])
        if command == "serve":  # the command stops where it would load the model; `url` starts it when it is needed
            self.monkeypatch.setattr("diptych.server.process.serve", lambda *arguments: None)
            self.serve_flags, self.server = arguments[1:], None
            arguments = (*arguments, "--host", "127.0.0.1", "--port", "0")
        if command == "generate":
            arguments = (*arguments, "--device", "cpu", "--default-sampling-params", json.dumps(SMALL))
        self.monkeypatch.setattr(sys, "argv", ["diptych", *arguments])
        with pytest.raises(SystemExit) as ended, contextlib.redirect_stdout(printed := io.StringIO()):
            main()
        assert not ended.value.code
        print(printed.getvalue(), end="")
        if command == "generate" and "--json" not in arguments and "--modality" not in arguments:
            assert [path for path in printed.getvalue().splitlines() if Path(path).stat().st_size]

    def run_curl(self, *arguments):
        curl = [require_program("curl", "curl"), "--disable", "--silent", "--fail", "--noproxy", "*"]
        (address,) = [argument for argument in arguments if "://" in argument]
        assert address.startswith(f"{URL}/")
        subprocess.run([*curl, *(argument.replace(URL, self.url()) for argument in arguments)], check=True)

    def run_python(self, *arguments):
        if arguments[0] == "-c":
            exec(arguments[1], {})
        elif arguments[0] == "docs/chart.py":
            chart = runpy.run_path(shutil.copytree(manual.ROOT / "docs", "docs") + "/chart.py")["FOLDER"] / "speed.svg"
            assert chart.read_text() == manual.read("docs/speed.svg"), "run python docs/chart.py"
        else:  # the training and the fuzzer take minutes
            assert arguments[0] in ("training/train.py", "tests/helpers/fuzz.py")
            assert (manual.ROOT / arguments[0]).is_file()

    def run_hf(self, action, repository):
        assert action == "download"
        snapshot_download(repository, local_files_only=True)

    # The programs below cannot run here. What their arguments say of this project is checked.

    def run_pip(self, action, *requirements):
        assert action == "install"
        for requirement in (each for each in requirements if not each.startswith("-")):
            folder, _, extras = requirement.rstrip("]").partition("[")
            project = tomllib.loads(manual.read(f"{folder}/pyproject.toml"))["project"]
            assert {*filter(None, extras.split(","))} <= project.get("optional-dependencies", {}).keys()

    def run_make(self, target):
        assert re.search(rf"^{target}:", manual.read("Makefile"), re.MULTILINE)

    def run_torchrun(self, *arguments):
        from torch.distributed.run import parse_args

        launch = parse_args(list(arguments))
        assert (launch.module, launch.training_script) == (True, "diptych")
        parse(*launch.training_script_args)

    def run_docker(self, action, *arguments):
        assert (manual.ROOT / "Dockerfile").is_file()
        if action != "build":
            assert action == "run"
            parse("serve", *arguments[arguments.index("diptych") + 1 :])

    def run_kubectl(self, *arguments):
        objects = yaml.safe_load_all(manifest := manual.read("deploy/kubernetes.yaml"))
        names = {f"{each['kind'].lower()}/{each['metadata']['name']}" for each in objects}
        for argument in arguments:
            if argument.startswith("--from-literal="):
                assert f"key: {argument.split('=')[1]}" in manifest
            elif "/" in argument:
                assert argument in names or (manual.ROOT / argument).is_file()


@pytest.fixture(scope="module")
def machine(models, tmp_path_factory):
    """A folder with the reader's cache of the Hub in hub/, and the files that the examples name in work/."""
    folder = tmp_path_factory.mktemp("machine")
    stand_ins.fill_hub_cache(folder / "hub", models)
    shutil.copytree(manual.ROOT / "examples", folder / "work" / "examples")
    stand_ins.write_users_files(folder / "work", models("z_image"))
    return folder


@pytest.fixture
def reader(machine, tmp_path, monkeypatch):
    def small_engine(self, model=None, **options):
        start(self, model, **{"device": "cpu", "default_sampling_params": SMALL} | options)

    start = diptych.Engine.__init__
    monkeypatch.setattr(diptych.Engine, "__init__", small_engine)
    monkeypatch.setenv("HF_HUB_CACHE", str(machine / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(machine / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(shutil.copytree(machine / "work", tmp_path / "work"))
    with contextlib.ExitStack() as stack:
        yield Reader(tmp_path, monkeypatch, stack)


@pytest.mark.parametrize("page", [page for page in manual.PAGES if manual.blocks(page)])
@pytest.mark.usefixtures("linear_vae", "short_previews")
def test_the_examples_work(page, reader):
    for block in manual.blocks(page):
        if (page, block.language) != (INSTALLS_A_FAMILY, "sh"):
            reader.follow(block)


@pytest.mark.parametrize(
    ("language", "code", "error"),
    [
        ("sh", "diptych generate 'A fox' --heigth 32", "heigth"),
        ("sh", "diptych bench --no-such-flag", "no-such-flag"),
        ("sh", "diptych generate 'A fox' --image missing.png & wait", "missing.png"),
        ("sh", "unknown-program", "unknown-program"),
        ("sh", "pip install '.[no-such-extra]'", "no-such-extra"),
        ("python", "import diptych; diptych.Request(promt='A fox')", "promt"),
        ("bash", "true", "no test runs"),
    ],
)
def test_a_broken_example_is_noticed(language, code, error, reader):
    with pytest.raises(Exception, match=error):
        reader.follow(manual.Block(language, code, "here"))
