"""Checks a model's configs, tokenizer and tensors. No weights are loaded, and of those on the hub only the headers."""

from collections import Counter
from collections.abc import Iterator

from diptych.config.options import Options
from diptych.doctor.checks import REPORT_IT, Check, Outcome, Target
from diptych.engine.executor.inputs import parse_request
from diptych.engine.startup import find_weights
from diptych.loader import zeros
from diptych.loader.stored import StoredTensor, StoredWeight
from diptych.models.registry import open_family
from diptych.request import Request
from diptych.runtime.model import build_on_meta

_ADVICE = f"Check the name and the files. If a complete copy of a published model fails, that is a bug. {REPORT_IT}"
_SAMPLE_BYTES = 2**14


def checks(target: Target) -> Iterator[Check]:
    files = _ModelFiles(target)
    yield Check("model files", files.read_configs, _ADVICE, essential=True)
    yield Check("special tokens", files.prepare_requests, _ADVICE)
    yield Check("tensors", files.match_tensors, _ADVICE, essential=True)
    yield Check("contents", files.sample_contents, "Check that the download ended, and that the disk had room for it.")


class _ModelFiles:
    """The checks of one model, which must run in this order."""

    def __init__(self, target: Target) -> None:
        self._name = target.model
        self._options = Options(revision=target.revision, weights=target.weights, tokenizer=target.tokenizer)
        self._weights: list[StoredWeight] = []

    def read_configs(self) -> str:
        self._checkpoint, build = open_family(self._name, self._options, headers_only=True)
        self._model = build_on_meta(build)
        has_commit = not (self._checkpoint.is_local or self._checkpoint.is_offline)
        commit = f" at commit {self._checkpoint.folder.name:.8}" if has_commit else ""
        return f"{self._checkpoint.name}{commit} is of the family {self._model.family.name}"

    def prepare_requests(self) -> str | Outcome:
        model = self._model
        requests = {"an image": Request(prompt="a fox")}
        if model.family.answers_in_text:
            requests["an answer"] = Request(prompt="a fox", output="text")
        requests |= model.family.check_model(model)
        for request in requests.values():
            parse_request(model, request)
        return f"the tokenizer has those for {', '.join(requests)}"

    def match_tensors(self) -> str:
        self._weights = find_weights(self._checkpoint, self._model, self._options) or []
        formats = Counter(
            weight.format or str(weight.tensors["values"].dtype).removeprefix("torch.") for weight in self._weights
        )
        size = sum(weight.bytes for weight in self._weights) / 1e9
        counts = ", ".join(f"{count} in {name}" for name, count in formats.most_common())
        return f"all names and shapes match the config: {counts}, {size:.3g} GB"

    def sample_contents(self) -> str | Outcome:
        """Look for the zeros that a download leaves if it is cut short after it has made room for the whole file."""
        paths = {weight.path for weight in self._weights}
        local = {path for path in paths if path.exists()}
        weights = [weight for weight in self._weights if weight.path in local]
        zeros.check_file_ends(weights)
        for weight in weights:
            if _seems_empty(weight.tensors["values"]):
                zeros.check_weight(weight)
        if not local:
            return Outcome("skipped", "no weights have been downloaded")
        return f"samples show no gaps in the {len(local)} of {len(paths)} files that are on this machine"


def _seems_empty(tensor: StoredTensor) -> bool:
    """Return whether a tensor's middle is all zeros."""
    with tensor.path.open("rb") as file:
        file.seek(tensor.offset + max(tensor.bytes - _SAMPLE_BYTES, 0) // 2)
        return not any(file.read(min(tensor.bytes, _SAMPLE_BYTES)))
