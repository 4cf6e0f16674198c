"""A program in two halves, which may run in different processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from diptych.kv.pool import Lease
from diptych.result import Result
from diptych.runtime.job import Job
from diptych.runtime.work import Steps


@dataclass
class Handoff:
    """All that painting takes from writing. Generators are not in it: they follow from the request's seed."""

    facts: Mapping[str, Any]  # JSON; they always arrive
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # these and the lease's keys may be lost on the way
    lease: Lease | None = None

    def collect(self, job: Job, most: int) -> Steps[None]:
        """Have the tensors and at `most` so many tokens of the lease here, once the job has reserved their room."""
        yield from ()


class TwoStageProgram:
    def write(self, job: Job) -> Steps[Handoff | Result]:
        """A result, if nothing is to be painted."""
        raise NotImplementedError

    def paint(self, job: Job, handoff: Handoff) -> Steps[Result]:
        raise NotImplementedError

    def __call__(self, job: Job) -> Steps[Result]:
        written = yield from self.write(job)
        return written if isinstance(written, Result) else (yield from self.paint(job, written))
