"""`Omni`: a client of `Engine`."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, overload

from diptych.compat.outputs import CompletionOutput, OmniRequestOutput
from diptych.compat.params import (
    DiffusionParallelConfig,
    OmniDiffusionSamplingParams,
    OmniPromptType,
    Params,
    RequestOutputKind,
    SamplingParams,
)
from diptych.compat.request_parser import ParamsByStage, read_request
from diptych.config import resolve
from diptych.config.options import Phase
from diptych.engine import Engine
from diptych.engine.stream import Stream
from diptych.errors import DiptychError, InputError
from diptych.request import Request
from diptych.result import Result, TextDelta

log = logging.getLogger("diptych")

Prompts = OmniPromptType | Sequence[OmniPromptType]
StageParams = Params | Sequence[Params] | None


class Started(NamedTuple):
    name: str
    request: Request
    stream: Stream
    warnings: list[str]


class Omni:
    """Keywords are `Engine`'s options and vLLM-Omni's; None means that one is not given."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        options = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(layout := options.get("parallel_config"), DiffusionParallelConfig):
            options["parallel_config"] = layout.given()
        modalities = options.pop("output_modalities", None)
        self._defaults = _take_adapter(options)
        deployment = resolve(options)
        self.engine = Engine(model, **options)
        assert self.engine._loaded is not None
        self._model = self.engine._loaded.model

        phases: list[Phase] = ["ar", "denoise"] if self._model.capabilities.has_ar_phase else ["denoise"]
        phases = [phase for phase in phases if phase in deployment.settings] or phases
        if modalities or phases == ["ar"]:
            self._defaults["modalities"] = modalities or ["text"]
        self.num_stages = len(phases)
        kinds: dict[Phase, type[Params]] = {"ar": SamplingParams, "denoise": OmniDiffusionSamplingParams}
        self.default_sampling_params_list = [kinds[p].showing(deployment.sampling.get(p, {})) for p in phases]
        self._numbers = itertools.count()
        self._running: dict[str, Stream] = {}

    @overload
    def generate(
        self,
        prompts: Prompts,
        sampling_params_list: StageParams = ...,
        *,
        py_generator: Literal[True],
        use_tqdm: Any = ...,
    ) -> Iterator[OmniRequestOutput]: ...
    @overload
    def generate(
        self,
        prompts: Prompts,
        sampling_params_list: StageParams = ...,
        *,
        py_generator: Literal[False] = ...,
        use_tqdm: Any = ...,
    ) -> list[OmniRequestOutput]: ...
    def generate(
        self,
        prompts: Prompts,
        sampling_params_list: StageParams = None,
        *,
        py_generator: bool = False,
        use_tqdm: Any = True,
    ) -> Iterable[OmniRequestOutput]:
        """The prompts run concurrently. Outputs come in their order, and for each the text before the pictures."""
        if self.engine._loaded is None:
            raise DiptychError("This Omni is closed; create a new one.")
        stages = ParamsByStage.of(
            self.default_sampling_params_list if sampling_params_list is None else sampling_params_list
        )
        requests = []
        for prompt in prompts if isinstance(prompts, list | tuple) else [prompts]:
            warnings: list[str] = []
            requests.append((read_request(prompt, stages, self._defaults, self._model, warnings.append), warnings))
        outputs = self._run(requests, stages, py_generator)
        return outputs if py_generator else list(outputs)

    def abort(self, request_ids: str | Iterable[str]) -> None:
        """They yield nothing more. Ids count this object's prompts from "0"."""
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            if stream := self._running.get(name):
                stream.close()

    def start_profile(self, *arguments: Any, **keywords: Any) -> None:
        log.warning("start_profile has no effect: each output's metrics time its phases, and `diptych bench` the rest.")

    def stop_profile(self, *arguments: Any, **keywords: Any) -> None:
        """There is no trace to return."""

    def close(self) -> None:
        self.engine.close()

    shutdown = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.engine.__exit__(*exception)

    def _run(
        self, requests: list[tuple[Request, list[str]]], stages: ParamsByStage, live: bool
    ) -> Iterator[OmniRequestOutput]:
        with contextlib.ExitStack() as stack:
            started = []
            for request, warnings in requests:
                name = str(next(self._numbers))
                self._running[name] = stream = stack.enter_context(self.engine.stream(request))
                stack.callback(self._running.pop, name)
                started.append(Started(name, request, stream, warnings))
            said: set[str] = set()
            for each in started:
                yield from self._follow(each, stages, live, said)

    def _follow(
        self, started: Started, stages: ParamsByStage, live: bool, said: set[str]
    ) -> Iterator[OmniRequestOutput]:
        common: dict[str, Any] = {"request_id": started.name, "prompt": started.request.prompt}
        in_pieces = live and stages.ar is not None and stages.ar.output_kind is RequestOutputKind.DELTA

        def text(written: CompletionOutput, result: Result | None = None) -> OmniRequestOutput:
            return OmniRequestOutput(**common, stage_id=0, final_output_type="text", outputs=[written], result=result)

        for event in started.stream:
            if isinstance(event, TextDelta) and in_pieces:
                yield text(CompletionOutput(event.text))
            if not isinstance(event, Result):
                continue
            event.warnings[:0] = dict.fromkeys(started.warnings)
            for warning in event.warnings:
                if warning not in said:
                    said.add(warning)
                    log.warning("%s", warning)
            # A script that speaks only to the denoising stage looks for its picture in the first output.
            apart = not event.images or bool(event.text and stages.ar)
            if apart:
                yield text(CompletionOutput("" if in_pieces else event.text, event.token_ids), event)
            if event.images:
                yield OmniRequestOutput(
                    **common,
                    stage_id=self.num_stages - 1,
                    final_output_type="image",
                    images=event.images,
                    custom_output={"ar_generated_text": event.text} if event.text and not apart else {},
                    result=event,
                )


def _take_adapter(options: dict[str, Any]) -> dict[str, Any]:
    """An adapter that is named at the start is that of every request that names none."""
    if isinstance(path := options.pop("lora_path", None), list | tuple):
        if len(path) > 1:
            raise InputError(f"lora_path has {len(path)} adapters, but a request takes one; merge them first.")
        path = path[0] if path else None
    return {"lora": path, "lora_scale": options.pop("lora_scale", None)} if path else {}
