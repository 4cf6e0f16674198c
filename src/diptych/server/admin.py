"""The routes that change the engine. They exist only with `--admin-key`, and need that key."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load as load_tensors

from diptych.engine.core import EngineCore
from diptych.engine.weight_update import WeightSource
from diptych.errors import CheckpointError, InputError
from diptych.server.parsing.bodies import read_body
from diptych.server.replies.errors import HttpError
from diptych.server.state import ServerState
from diptych.utils.validation import Checked

log = logging.getLogger("diptych")

Body = TypeVar("Body", bound=Checked)

_SAFETENSORS_BODY = {"requestBody": {"content": {"application/octet-stream": {}}}, "security": [{"key": []}]}


class WakeupRequest(Checked):
    """The body of /v1/omni/wakeup."""

    stage_ids: tuple[int, ...] | None = Field(default=None, min_length=1)
    """vLLM-Omni's numbers of the stages. Here all stages sleep and wake together."""


class SleepRequest(WakeupRequest):
    """The body of /v1/omni/sleep."""

    level: Literal[1, 2] = 2
    """1 keeps the weights in host memory. 2, the default as in vLLM-Omni, reads them again on waking."""


class LoadLoRARequest(Checked):
    """The body of /v1/load_lora_adapter."""

    lora_name: str = Field(max_length=256, pattern=r"^[^\x00-\x1f]+$")
    """The name by which requests select it."""

    lora_path: str = Field(min_length=1, max_length=4096)
    """Its file or folder on the server, or its hub id."""

    load_inplace: bool = False
    """Replace a LoRA that has this name."""

    is_3d_lora_weight: bool = False
    """It is not needed: the file's own keys and shapes are checked against the model."""


class UnloadLoRARequest(Checked):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str = Field(min_length=1)

    lora_int_id: int | None = None
    """As in vLLM, it is not used."""


class UpdateWeightsRequest(Checked):
    """The body of /update_weights_from_disk, as in SGLang."""

    model_path: str = Field(min_length=1)
    """A file or a folder on the server."""
    target_modules: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The components to take from it, such as "transformer". By default, all that it holds."""
    flush_cache: Literal[True] = True
    """What was computed with the old weights is always dropped."""


def admin_routes(state: ServerState) -> APIRouter:
    """Return the routes. `Guard` checks the key for their paths, and keeps them out of the queue of requests."""
    router = APIRouter(dependencies=[Depends(_require_checked_key), Depends(_refuse_query)], tags=["admin"])

    @router.post("/v1/omni/sleep", openapi_extra=describe_body(SleepRequest))
    async def sleep(http: Request) -> dict[str, Any]:
        """Finish the requests so far, and free the GPUs. Requests get 503 until /v1/omni/wakeup."""
        body, core = await read_fields(http, SleepRequest, state), state.require_ready(may_sleep=True)
        warnings = _check_stage_ids(body.stage_ids, core)
        reply = await state.sleep.sleep(core, body.level)
        if body.level == 2 and core.updater is not None and core.updater.version:
            warnings.append("The weights have been updated, so level 2 keeps them in host memory.")
        return _success(http, warnings, reply["freed_bytes"])

    @router.post("/v1/omni/wakeup", openapi_extra=describe_body(WakeupRequest))
    async def wake_up(http: Request) -> dict[str, Any]:
        """Take the GPUs' memory back, and accept requests again."""
        body, core = await read_fields(http, WakeupRequest, state), state.require_ready(may_sleep=True)
        warnings = _check_stage_ids(body.stage_ids, core)
        if not await state.sleep.wake_up(core):
            return {"status": "SKIPPED", "reason": "The engine is not asleep."}
        return _success(http, warnings)

    @router.post("/v1/load_lora_adapter", openapi_extra=describe_body(LoadLoRARequest))
    async def load_lora_adapter(http: Request) -> PlainTextResponse:
        """Check a LoRA, and offer it under a name until the server stops."""
        body = await read_fields(http, LoadLoRARequest, state)
        state.require_ready(may_sleep=True)
        await asyncio.to_thread(state.adapters.load, body.lora_name, body.lora_path, replace=body.load_inplace)
        state.redactor.add(body.lora_path, body.lora_name)
        log.info("The LoRA %r is now %s.", body.lora_name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @router.post("/v1/unload_lora_adapter", openapi_extra=describe_body(UnloadLoRARequest))
    async def unload_lora_adapter(http: Request) -> PlainTextResponse:
        """Stop offering a LoRA. Requests that have been accepted keep it."""
        body = await read_fields(http, UnloadLoRARequest, state)
        state.require_ready(may_sleep=True)
        await asyncio.to_thread(state.adapters.unload, body.lora_name)
        log.info("The LoRA %r is unloaded.", body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    @router.post("/update_weights_from_disk", openapi_extra=describe_body(UpdateWeightsRequest))
    async def update_weights_from_disk(http: Request) -> dict[str, Any]:
        """Finish the requests so far, and replace some or all weights by those in a file or a folder."""
        body = await read_fields(http, UpdateWeightsRequest, state)
        return await _update_weights(state, body.model_path, body.target_modules or ())

    @router.post("/update_weights_from_tensor", openapi_extra=_SAFETENSORS_BODY)
    async def update_weights_from_tensor(http: Request) -> dict[str, Any]:
        """Finish the requests so far, and replace some weights by those in the body, which is a safetensors file."""
        try:
            tensors = await asyncio.to_thread(load_tensors, bytes(http.state.context.take_body()))
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise InputError(f"The body should be the bytes of a safetensors file ({error}).") from None
        return await _update_weights(state, tensors)

    return router


async def _update_weights(state: ServerState, source: WeightSource, components: Sequence[str] = ()) -> dict[str, Any]:
    """Update the weights, and return SGLang's reply with the new version."""
    core = state.require_ready()
    async with state.sleep.kept_awake(core):
        try:
            version = await asyncio.to_thread(core.update_weights, source, components)
        except CheckpointError as error:  # the fault is the caller's file, and not the server's model
            raise HttpError(400, "invalid_weights", str(error)) from None
    log.info("The weights are now at version %d.", version)
    return {"success": True, "message": "The weights have been updated.", "weight_version": version}


def describe_body(kind: type[Checked]) -> dict[str, Any]:
    """Return the `openapi_extra` of an admin route that takes this body."""
    return {
        "requestBody": {"content": {"application/json": {"schema": kind.model_json_schema()}}},
        "security": [{"key": []}],
    }


async def read_fields(http: Request, kind: type[Body], state: ServerState) -> Body:
    """Return the body of a request to an admin route. An empty one has no fields."""
    data = http.state.context.take_body()
    fields = await read_body(data, http.scope, state.settings) if data.strip() else {}
    try:
        return kind.model_validate(fields)
    except InputError as error:  # it names the class, which means nothing to a client
        raise InputError(str(error).replace(kind.__name__.lower(), "request", 1)) from None


def _check_stage_ids(stage_ids: tuple[int, ...] | None, core: EngineCore) -> list[str]:
    """Refuse a stage that does not exist, and return a warning if one is left out. Each phase counts as a stage."""
    has_two_phases = core.model.ar_model is not None and core.denoises
    known = {0, 1} if has_two_phases or len(core.deployment.stages) > 1 else {0}
    if stage_ids is None or set(stage_ids) == known:
        return []
    if set(stage_ids) - known:
        raise InputError(f"stage_ids should be {sorted(known)} for this model, or be left out.")
    return ["stage_ids leaves out a stage, but all stages sleep and wake together."]


def _success(http: Request, warnings: list[str], freed_bytes: int = 0) -> dict[str, Any]:
    """Return vLLM-Omni's reply. One acknowledgement stands for all ranks, and has the bytes of one of them."""
    ack = {"task_id": http.state.context.id, "status": "SUCCESS", "stage_id": None, "rank": 0}
    ack |= {"freed_bytes": freed_bytes, "metadata": {}, "error_msg": None}
    return {"status": "SUCCESS", "acks": [ack], "warnings": warnings}


async def _require_checked_key(http: Request) -> None:
    """Refuse a spelling of a path that the router matches and `Guard` does not, such as with a trailing newline."""
    if not http.state.context.is_admin:
        raise HttpError(404, "no_such_route", "There is no such route. /docs lists the routes.")


async def _refuse_query(http: Request) -> None:
    """Refuse fields in the URL, where vLLM's own /sleep has its level. They are not quoted, since one may be a key."""
    if http.query_params:
        raise InputError("This route takes nothing after the ? of its URL. Send its fields in the body, as JSON.")
