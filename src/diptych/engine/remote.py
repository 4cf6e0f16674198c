"""A model whose weights are in other processes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from diptych.engine.degrees import place
from diptych.engine.ranks import wire
from diptych.engine.ranks.cluster import Cluster
from diptych.engine.replicas import Replicas, WarmUp
from diptych.engine.startup import find_tensors
from diptych.engine.worker import Processes
from diptych.launcher import find_launch
from diptych.layers.backend import Backend
from diptych.models.checkpoint import Checkpoint
from diptych.options import Options
from diptych.parallel import Degrees
from diptych.request import Request
from diptych.runtime.model import Model, blueprint


class Remote(NamedTuple):
    model: Model  # without storage; it checks requests
    host: Processes

    @property
    def settings(self) -> dict[str, Any]:
        return self.host.settings

    @property
    def load_seconds(self) -> float:
        return self.host.load_seconds

    def prepare(self, request: Request) -> bytes:
        return _pack(self.model, request)


def _pack(model: Model, request: Request) -> bytes:
    settled, warnings = wire.settle(request)
    model.program(settled)
    return wire.pack(settled, warnings)


def start_remote(
    checkpoint: Checkpoint,
    build: Callable[[Backend], Model],
    options: Options,
    degrees: Degrees,
    warm_up_seconds: float | None = None,
) -> Remote:
    """It returns before the weights are loaded. With `warm_up_seconds`, even 0, workers that fail are replaced."""
    model = blueprint(build)
    place(degrees, model, options)
    find_tensors(checkpoint, model, options)
    if warm_up_seconds is None or find_launch():
        return Remote(model, Cluster(checkpoint.name, options, degrees))
    # Long enough for the kernels of both phases, at the usual size.
    request = Request(prompt="a red circle", num_inference_steps=2, max_new_tokens=8, aspect_ratio="1:1", seed=0)
    warm_up = WarmUp(_pack(model, request), warm_up_seconds) if warm_up_seconds else None
    return Remote(model, Replicas(lambda number: Cluster(checkpoint.name, options, degrees), 1, warm_up))
