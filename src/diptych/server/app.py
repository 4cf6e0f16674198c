"""The FastAPI application, with all its routes."""

import importlib.metadata
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, HTMLResponse
from fastapi.routing import APIRoute
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from diptych.errors import UnavailableError
from diptych.request import Tag
from diptych.server.admin import admin_routes
from diptych.server.admission.guard import Guard
from diptych.server.metrics import CHAT, EDITS, GENERATIONS, Metrics
from diptych.server.openapi import describe, render_reference
from diptych.server.replies.chat import ChatReply
from diptych.server.replies.errors import HttpError, json_response
from diptych.server.replies.image_store import FILES
from diptych.server.replies.images import EditReply, GenerationReply
from diptych.server.running import run
from diptych.server.settings import Limits
from diptych.server.state import ServerState

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; frame-ancestors 'none'"
_EXPOSED_HEADERS = ("X-Request-Id", "X-Seed", "X-Warnings", "Retry-After", "Content-Disposition")


def make_app(state: ServerState) -> ASGIApp:
    app = FastAPI(title="Diptych", version="1", docs_url=None, redoc_url=None)
    metrics = Metrics(state)
    app.add_middleware(Guard, state=state, metrics=metrics)
    app.mount("/page", StaticFiles(directory=_PAGE))
    if state.settings.admin_key is not None:
        admin = admin_routes(state)
        app.include_router(admin)
        state.admin_paths = {route.path for route in admin.routes if isinstance(route, APIRoute)}

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http.method} {http.scope['path']}. /docs lists the routes."
        response = HttpError(error.status_code, "no_such_route", message).response()
        response.headers.update(error.headers or {})
        return response

    @app.post(GENERATIONS, openapi_extra=describe(GENERATIONS))
    async def generate(http: Request) -> Response:
        """Generate images from a prompt."""
        return await run(http, GENERATIONS, GenerationReply, state, metrics)

    @app.post(EDITS, openapi_extra=describe(EDITS))
    async def edit(http: Request) -> Response:
        """Generate images from a prompt and input images."""
        return await run(http, EDITS, EditReply, state, metrics)

    @app.post(CHAT, openapi_extra=describe(CHAT))
    async def chat(http: Request) -> Response:
        """Answer in text, or generate images if given `modalities: ["image"]` or any image setting.

        A server whose model or deployment is for images generates them by default.
        """
        return await run(http, CHAT, ChatReply, state, metrics)

    @app.get(FILES + "/{name}", response_class=Response)
    async def stored_image(name: str) -> Response:
        """Return an image from a reply with `response_format="url"`. It needs no API key."""
        if (file := state.store.get(name)) is None:
            raise HttpError(404, "image_not_found", "This image has expired, or this server never had it.")
        return Response(file, media_type=f"image/{name.partition('.')[2]}", headers={"Cache-Control": "private"})

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        """List the served model and its LoRAs, with its family and the server's limits."""
        return {"object": "list", "data": _model_cards(state)}

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> dict[str, Any]:
        """Return one entry of /v1/models."""
        public_name = state.public_name(name)
        for card in _model_cards(state):
            if card["id"] == public_name:
                return card
        raise state.model_not_found(name, 404)

    @app.get("/version")
    async def version() -> dict[str, str]:
        """Return Diptych's version."""
        try:
            return {"version": importlib.metadata.version("diptych")}
        except importlib.metadata.PackageNotFoundError:  # it runs from its source
            return {"version": "unknown"}

    @app.get("/health", responses={503: {"description": "The server is not accepting requests."}})
    async def health() -> Response:
        """Answer 200 while at least one replica accepts requests."""
        replicas = []
        for replica in state.replicas:
            last_error = state.redactor.text(replica.last_error) or None
            replicas.append({"status": replica.state, "restarts": replica.restarts, "last_error": last_error})
        return json_response({"status": state.status, "replicas": replicas}, 200 if state.accepts_requests else 503)

    @app.get("/health/live")
    async def live() -> dict[str, str]:
        """Answer 200 as long as the server's own process runs, even while its workers load."""
        return {"status": "alive"}

    @app.get("/is_sleeping")
    async def is_sleeping() -> dict[str, bool]:
        """Say whether the engine has freed its GPUs, at the operator's word or because it is idle."""
        return {"is_sleeping": state.core is not None and state.core.sleep_level > 0}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """Export the metrics for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def reference() -> Response:
        return HTMLResponse(render_reference(app.openapi(), state.settings.root_path))

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    if state.settings.root_path:
        app.servers = [{"url": state.settings.root_path}]
    app.openapi().setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    if not (origins := state.settings.allowed_origins):
        return app
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS)


def _model_cards(state: ServerState) -> list[dict[str, Any]]:
    """Return the entries of /v1/models: one for each served name, and then one for each LoRA. It reads the disk."""
    if state.core is None:
        raise UnavailableError("The server is loading. Try again when /health answers 200.")
    family = state.core.family
    defaults = state.core.deployment.sampling.get("denoise", {})
    can_output = {"image": state.core.denoises, "text": family.answers_in_text}
    loras = state.adapters.names()
    card = {
        "object": "model",
        "created": state.started,
        "owned_by": "diptych",
        "parent": None,
        "limits": state.settings.model_dump(include=set(Limits.model_fields)),
        "max_concurrency": state.core.max_concurrency,
        "adapters": loras,
        "family": family.name,
        "outputs": [output for output, can in can_output.items() if can],
        "reads_images": family.reads_images,
        "max_images": family.max_images,
        "has_alpha": family.has_alpha,
        "guidance_offset": family.guidance_offset,
        "guided_by_default": state.core.model.uses_cfg(defaults.get("guidance_scale")),
        "default_strength": defaults.get("strength", family.default_strength),
        "default_strength_with_mask": defaults.get("strength", 1.0),
        "request_fields": sorted(family.request_fields),
        # The field that takes an earlier reply's `text` or `token_ids` in place of the AR phase, if there is one.
        "text_field": family.field_tagged(Tag.AR_TEXT),
        "token_ids_field": family.field_tagged(Tag.AR_TOKENS),
    }
    adapters = [{"id": name} | card | {"parent": state.name, "adapters": []} for name in loras]
    return [*({"id": name} | card for name in state.names), *adapters]
