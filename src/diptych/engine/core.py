"""`EngineCore`: a deployment and the executor that runs it. `Engine`, the server and the benchmark are its clients."""

import asyncio
import contextlib
import functools
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeGuard, overload

from diptych.config import Deployment, with_defaults
from diptych.config.torchrun import Launch
from diptych.engine.commands import CommandCall, CommandReply, EngineCommand
from diptych.engine.executor.data_parallel import DataParallelRouter, WarmUp
from diptych.engine.executor.factory import start_executor
from diptych.engine.executor.messages import WorkerStatus
from diptych.engine.executor.protocol import Executor, copy_error
from diptych.engine.executor.uniproc import UniProcExecutor
from diptych.engine.identity import EngineIdentity, RequestIdentity
from diptych.engine.planning.placement import Placement, announce, check_devices, place_stages
from diptych.engine.startup import LoadedModel
from diptych.engine.step_loop import Submission
from diptych.engine.stream import Describe, Stream, make_submission, stream_async
from diptych.engine.weight_update import WeightSource, WeightUpdater
from diptych.errors import DiptychError, EngineClosedError, InputError, explained
from diptych.request import Request
from diptych.result import Event, Provenance, Result
from diptych.runtime.model import Model

Load = Callable[[Request], Request]

_SMALL_FILES_SECONDS = 0.2  # how long a start waits for the checksums of the weights; they go on in the background


class EngineCore(contextlib.AbstractContextManager["EngineCore"]):
    """Validates requests, fills in their defaults and submits them to an executor. It is safe for any thread.

    The executor stops when nothing refers to the core any more.
    """

    def __init__(self, deployment: Deployment, executor: Executor[Any], identity: EngineIdentity | None = None) -> None:
        self.deployment = deployment
        self.executor = executor
        self.family = executor.model.family  # unlike `model`, still there after `close`
        self.launch: Launch | None = None  # set under torchrun
        self.closed = False
        self.sleep_level = 0  # as of the last command's reply; 0 while awake
        self.updater: WeightUpdater | None = None  # set by `start`
        self._pid = os.getpid()
        self._identity = identity  # without it, results do not say how they were made
        weakref.finalize(self, executor.stop)

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str] | None,
        options: Mapping[str, Any],
        supervised: bool = False,
        warm_up_seconds: float = 0,
    ) -> Self:
        """Resolve the options, and `start` the deployment."""
        with explained("loading the model"):
            return cls.start(place_stages(model, options), supervised, warm_up_seconds)

    @classmethod
    def start(cls, placement: Placement, supervised: bool = False, warm_up_seconds: float = 0) -> Self:
        """Start an executor. Worker processes may still be loading when this returns.

        If `supervised`, the weights are always in worker processes, which are replaced when they fail. Each new set of
        them first runs a short request for at most `warm_up_seconds`, unless that is 0.
        """
        with explained("loading the model"):
            check_devices(placement.stages)
            announce(placement.stages, placement.model)
            warm_up = None
            if warm_up_seconds:
                warm_up = WarmUp(_warm_up_request(placement.deployment, placement.model), warm_up_seconds)
            identity = EngineIdentity(placement.checkpoint, placement.deployment, placement.config_files)
            executor = start_executor(placement, supervised, warm_up)
            identity.may_load_again = not isinstance(executor, UniProcExecutor)
            core = cls(placement.deployment, executor, identity)
            core.launch = placement.launch
            core.updater = WeightUpdater(placement.checkpoint, identity, isinstance(executor, DataParallelRouter))
            return core

    @property
    def model(self) -> Model:
        """The model. It has no storage here if the weights are in worker processes."""
        return self.executor.model

    @property
    def loaded(self) -> LoadedModel:
        """The weights and the step loop of an engine that runs in this process, for benchmarks and tests."""
        if not isinstance(self.executor, UniProcExecutor):
            raise InputError("This needs the weights in this process; leave out the parallel degrees and the stages.")
        return self.executor.loaded

    @property
    def rank_reports(self) -> Sequence[WorkerStatus | LoadedModel]:
        """For each rank of a started engine, an object with its `settings` and its `load_seconds`."""
        return list(self.executor.statuses.values()) or [self.loaded]

    @property
    def denoises(self) -> bool:
        """Whether the deployment can generate images. One that runs only the AR stage cannot."""
        return _denoises(self.deployment)

    @property
    def max_concurrency(self) -> int:
        """The number of requests that can run at once, over all stages and replicas."""
        return sum(stage.options.max_num_seqs * stage.options.data_parallel_size for stage in self.deployment.stages)

    def wait_until_started(self) -> None:
        """Wait until the weights are loaded. If that fails or is interrupted, close the core and raise."""
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.executor.wait_until_started()
            on_failure.pop_all()
        if self._identity is not None:
            self._identity.start_hashing().join(_SMALL_FILES_SECONDS)

    def _complete(self, request: Request) -> Request:
        if not isinstance(request, Request):
            raise InputError(f"Expected a Request, such as Request(prompt='a red fox'), not {type(request).__name__}.")
        self._require_usable()
        return complete_request(request, self.deployment, self.model)

    def _require_usable(self) -> None:
        if self.closed:
            raise EngineClosedError("The engine is closed; create a new one.")
        if os.getpid() != self._pid:  # no thread survives a fork, so nothing would answer
            raise DiptychError(
                "This engine was created before a fork, as multiprocessing makes by default, and cannot be used after "
                "it. Share the engine among threads, or create one in each process, with the start method 'spawn'."
            )

    def command(self, command: EngineCommand) -> Future[dict[str, Any]]:
        """Queue a command behind the requests so far. Return a future, which cannot be cancelled, of its reply."""
        self._require_usable()
        future: Future[dict[str, Any]] = Future()
        future.set_running_or_notify_cancel()

        def send(outcome: CommandReply | DiptychError) -> None:
            if isinstance(outcome, DiptychError):
                future.set_exception(outcome)
            else:
                self.sleep_level = outcome.values.get("sleep_level", self.sleep_level)
                future.set_result(outcome.values)

        self.executor.submit(Submission(CommandCall(command), send))
        return future

    def update_weights(self, source: WeightSource, components: Sequence[str] = ()) -> int:
        """Replace weights once the requests so far have ended. Wait for that, and return the new version.

        If any `components` are named, only those are taken from a file or a folder.
        """
        self._require_usable()
        assert self.updater is not None
        with explained("updating the weights"):
            return self.updater.update(source, tuple(components), self.model.weight_loaders(), self.command)

    def prepare(self, request: Request, load: Load | None = None) -> tuple[Any, Describe]:
        """Return a valid request in the form that the executor takes, and a function that gives its provenance."""
        with explained("preparing the request"):
            completed = self._complete(request)
            identity = RequestIdentity(completed)
            program = self.executor.prepare(load(completed) if load else completed)
            if self._identity is None:
                return program, Provenance
            identity.hash()
            self._identity.start_hashing()
        return program, functools.partial(identity.provenance, self._identity, self.family)

    def prepare_all(self, requests: Request | Iterable[Request]) -> list[tuple[Any, Describe]]:
        """Prepare each request, with the function that gives its result's provenance. An error gives the index."""
        prepared = []
        listed: Iterable[Any] = requests if _is_several(requests) else [requests]
        for index, request in enumerate(listed):
            try:
                prepared.append(self.prepare(request))
            except DiptychError as error:
                raise with_index(error, index, requests) from error.__cause__
        return prepared

    @overload
    def generate(self, requests: Request) -> Result: ...
    @overload
    def generate(self, requests: Iterable[Request]) -> list[Result]: ...
    def generate(self, requests: Request | Iterable[Request]) -> Result | list[Result]:
        """Run requests concurrently and return their results in order. The first failure cancels the others."""
        programs = self.prepare_all(requests)
        outcomes: queue.SimpleQueue[tuple[int, Result | DiptychError]] = queue.SimpleQueue()

        def send(index: int, event: Event | DiptychError) -> None:
            if isinstance(event, Result | DiptychError):
                outcomes.put((index, event))

        results: dict[int, Result] = {}
        with contextlib.ExitStack() as stack:
            for index, (program, describe) in enumerate(programs):
                submission = make_submission(program, describe, functools.partial(send, index), streamed=False)
                stack.callback(self.executor.cancel, submission)
                self.executor.submit(submission)
            while len(results) < len(programs):
                index, outcome = outcomes.get()
                if isinstance(outcome, DiptychError):
                    raise with_index(outcome, index, requests)
                results[index] = outcome
        return results[0] if isinstance(requests, Request) else [results[index] for index in sorted(results)]

    def stream(self, request: Request, load: Load | None = None) -> Stream:
        """Start a request and return its events. If it names files where the model takes tensors, `load` reads them."""
        return Stream(*self.prepare(request, load), self.executor, owner=self)

    async def open_async_stream(self, request: Request, streamed: bool = True) -> AsyncGenerator[Event, None]:
        """Validate a request now, and return its events. The request starts at the first iteration.

        A caller that uses only the result says `streamed=False`. Its events may start over, on another replica.
        """
        program, describe = await asyncio.to_thread(self.prepare, request)
        return stream_async(program, describe, self.executor, streamed)

    def close(self) -> None:
        """Fail any unfinished requests and free the executor's resources. Closing twice is harmless."""
        self.closed = True
        self.executor.close()

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind not in (None, SystemExit):
            self.executor.abort()  # under torchrun, `close` alone would wait for the other processes
        self.close()


def with_index(error: DiptychError, index: int, requests: Request | Iterable[Request]) -> DiptychError:
    """Return the error of one of `requests`. If the caller gave a list, it starts with the request's index."""
    if not _is_several(requests):
        return error
    indexed = copy_error(error, f"requests[{index}]: ")
    indexed.__cause__ = error.__cause__
    return indexed


def _is_several(requests: object) -> TypeGuard[Iterable[Any]]:
    """Return whether this is a list of requests. A string or a dict is one item, so that it is refused as a whole."""
    return isinstance(requests, Iterable) and not isinstance(requests, Request | str | dict)


def _denoises(deployment: Deployment) -> bool:
    return deployment.stages[-1].phase != "ar"


def complete_request(request: Request, deployment: Deployment, model: Model) -> Request:
    """Return the request with the deployment's sampling defaults in the fields that it leaves out."""
    if request.output == "image" and not _denoises(deployment):
        raise InputError("This engine runs only the AR stage, so it cannot generate images; ask for output='text'.")
    return with_defaults(request, deployment, model.family)


def _warm_up_request(deployment: Deployment, model: Model) -> Request:
    """Return a request that is just long enough to compile the kernels of both phases, at the default image size."""
    fields: dict[str, Any] = {"prompt": "a red circle", "max_new_tokens": 8, "seed": 0}
    if _denoises(deployment):
        fields |= {"num_inference_steps": 2, "aspect_ratio": "1:1"}
    else:
        fields["output"] = "text"
    return complete_request(Request(**fields), deployment, model)
