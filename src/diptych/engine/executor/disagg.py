"""Disaggregation: the AR stage and the denoising stage run on different ranks, each on a different request."""

import bisect
import functools
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from diptych.engine.executor.messages import PackedRequest, WorkerStatus
from diptych.engine.executor.protocol import Executor, copy_error
from diptych.engine.executor.router import PackedSubmission, Router, cancellation_error, priority_of
from diptych.engine.executor.serialization import WorkerEvent
from diptych.errors import DiptychError
from diptych.result import Result
from diptych.runtime.kv_transfer import HandoffMetadata, TransferDone


@dataclass
class _Route:
    """A request's submissions to the two stages."""

    ar: PackedSubmission  # it holds the exported tensors, and cancelling it frees them
    denoise: PackedSubmission | None = None
    handoffs: list[HandoffMetadata] = field(default_factory=list)  # one from each rank of the AR stage


class DisaggRouter(Router):
    """An `Executor` that runs a request on the AR stage and then, with its handoff, on the denoising stage.

    At most `max_inflight` image requests are between the start of their AR phase and the end of their transfer. The
    others wait here, by priority and then by arrival. One more may start if it is more urgent than one of those, which
    would otherwise all be denoised before it.

    `settings` are added to every result's. If either stage fails, both are stopped.
    """

    def __init__(
        self,
        ar: Executor[PackedRequest],
        denoise: Executor[PackedRequest],
        max_inflight: int,
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(denoise.model)
        self.stages = ar, denoise
        self._ar = ar
        self._denoise = denoise
        self._max_inflight = max_inflight
        self._settings = settings
        self._waiting: list[PackedSubmission] = []
        self._inflight: set[PackedSubmission] = set()
        self._routes: dict[PackedSubmission, _Route] = {}
        for stage in self.stages:
            threading.Thread(target=self._watch, args=(stage,), name="diptych-stage", daemon=True).start()

    @property
    def statuses(self) -> Mapping[int, WorkerStatus]:
        return dict(enumerate(status for stage in self.stages for status in stage.statuses.values()))

    def wait_until_started(self) -> None:
        try:
            for stage in self.stages:
                stage.wait_until_started()
        except DiptychError:  # this stage may have ended only because the other failed, so wait for the first error
            self.wait_until_ended()
        if self.fatal_error is not None:
            raise self.fatal_error

    def _watch(self, stage: Executor[PackedRequest]) -> None:
        stage.wait_until_ended()
        self._fail_with(stage)

    def _fail_with(self, stage: Executor[PackedRequest]) -> None:
        error = stage.fatal_error
        assert error is not None
        name = "AR" if stage is self._ar else "Denoising"
        self._fail(copy_error(error, prefix=f"{name} stage: "))

    def _route(self, submission: PackedSubmission) -> None:
        if submission.program.output == "image":
            bisect.insort(self._waiting, submission, key=priority_of)
            self._admit()
        else:
            self._start_ar(submission)

    def _is_idle(self) -> bool:
        return not self._routes and not self._waiting

    def _begin_command(self) -> Sequence[Executor[PackedRequest]]:
        return self.stages

    def _admit(self) -> None:
        while self._waiting and self._has_room_for(self._waiting[0]):
            submission = self._waiting.pop(0)
            self._inflight.add(submission)
            self._start_ar(submission)

    def _has_room_for(self, submission: PackedSubmission) -> bool:
        if len(self._inflight) == self._max_inflight:
            return any(priority_of(submission) < priority_of(other) for other in self._inflight)
        return len(self._inflight) < self._max_inflight

    def _start_ar(self, submission: PackedSubmission) -> None:
        receive = functools.partial(self._receive, submission, self._ar)
        self._routes[submission] = _Route(self._forward(self._ar, submission.program, receive))

    def _start_denoise(self, submission: PackedSubmission, route: _Route) -> None:
        request = msgspec.structs.replace(submission.program, handoffs=route.handoffs)
        receive = functools.partial(self._receive, submission, self._denoise)
        route.denoise = self._forward(self._denoise, request, receive)

    def _cancel(self, submission: PackedSubmission) -> None:
        route = self._routes.get(submission)
        if submission in self._waiting:
            self._waiting.remove(submission)
            submission.send(cancellation_error())
        elif route and route.denoise:
            # The exported tensors stay until this stage has let go, or it could read memory that is being reused.
            self._denoise.cancel(route.denoise)
        elif route:
            self._end(submission, cancellation_error())

    def _receive(self, submission: PackedSubmission, stage: Executor[PackedRequest], event: WorkerEvent) -> None:
        route = self._routes.get(submission)
        if route is None or (route.denoise and stage is self._ar):
            return
        match event:
            case DiptychError() if stage.fatal_error is not None:
                self._fail_with(stage)
            case HandoffMetadata():
                route.handoffs.append(event)
                if len(route.handoffs) == len(stage.statuses):
                    self._start_denoise(submission, route)
            case TransferDone():
                self._release_ar(submission)
            case Result():
                event.timings["total_seconds"] = time.perf_counter() - submission.arrived
                event.settings.update(self._settings)
                self._end(submission, event)
            case DiptychError():
                self._end(submission, event)
            case _:
                submission.send(event)

    def _release_ar(self, submission: PackedSubmission) -> None:
        """Free what the AR stage holds for a request, and admit the next one."""
        self._ar.cancel(self._routes[submission].ar)
        self._inflight.discard(submission)
        self._admit()

    def _end(self, submission: PackedSubmission, outcome: Result | DiptychError) -> None:
        self._release_ar(submission)
        del self._routes[submission]
        submission.send(outcome)

    def _shut_down(self, fatal_error: DiptychError) -> None:
        for submission in [*self._routes, *self._waiting]:
            submission.send(fatal_error)
        for stage in self.stages:
            stage.close()
