"""Programs whose AR phase and denoising phase can run in different processes."""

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
    """Everything that the denoising phase takes from the AR phase.

    It holds no random generators, since those follow from the request's seed. Between separate stages, `tensors` and
    the lease's KV may be lost on the way, and the denoising phase then computes them again.
    """

    payload: Mapping[str, Any]  # plain JSON values, which always arrive
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    lease: Lease | None = None

    def wait_for_transfer(self, job: Job, max_tokens: int, /) -> Steps[None]:
        """Wait until `tensors`, and the KV of at most `max_tokens` tokens, are in this process.

        The job must have reserved room for them. Within one process there is nothing to wait for.
        """
        yield from ()


class TwoStageProgram:
    """A program made of an AR phase and a denoising phase, with a `Handoff` between them."""

    def run_ar_phase(self, job: Job) -> Steps[Handoff | Result]:
        """Run the AR phase. Return the handoff, or the result if the request generates no image."""
        raise NotImplementedError

    def run_denoise_phase(self, job: Job, handoff: Handoff) -> Steps[Result]:
        """Run the denoising phase, and decode the images."""
        raise NotImplementedError

    def __call__(self, job: Job) -> Steps[Result]:
        """Run both phases in this process."""
        outcome = yield from self.run_ar_phase(job)
        if isinstance(outcome, Result):
            return outcome
        return (yield from self.run_denoise_phase(job, outcome))
