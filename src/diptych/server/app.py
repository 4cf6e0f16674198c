"""The FastAPI application, with all its routes."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from diptych.errors import UnavailableError
from diptych.server.chat import ChatReply
from diptych.server.errors import HttpError, json_response
from diptych.server.guard import Guard
from diptych.server.images import EditReply, GenerationReply
from diptych.server.metrics import CHAT, EDITS, GENERATIONS, Metrics
from diptych.server.openapi import describe
from diptych.server.running import run
from diptych.server.settings import Limits
from diptych.server.state import ServerState

_PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; connect-src 'self' data: blob:; frame-ancestors 'none'"


def make_app(state: ServerState) -> FastAPI:
    app = FastAPI(title="Diptych", version="1", redoc_url=None)
    metrics, started = Metrics(state), int(time.time())
    app.add_middleware(Guard, state=state, metrics=metrics)
    app.mount("/page", StaticFiles(directory=_PAGE))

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
        """Answer in text, or generate images if given `modalities: ["image"]` or any image setting."""
        return await run(http, CHAT, ChatReply, state, metrics)

    def model_card() -> dict[str, Any]:
        if state.service is None:
            raise UnavailableError("The server is loading. Try again when /health answers 200.")
        model = state.service.model
        return {
            "id": state.name,
            "object": "model",
            "created": started,
            "owned_by": "diptych",
            "limits": state.settings.model_dump(include=set(Limits.model_fields)),
            "adapters": list(state.settings.loras),
            "family": model.capabilities.family,
            "outputs": state.service.outputs,
            "reads_images": model.capabilities.reads_images,
        }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """List the served model, with its capabilities and the server's limits."""
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != state.name:
            raise HttpError(404, "model_not_found", f"This server has the model {state.name!r}, not {name!r}.")
        return model_card()

    @app.get("/health", responses={503: {"description": "The server is not accepting requests."}})
    async def health() -> Response:
        """Answer 200 while at least one replica accepts requests."""
        replicas = [
            {"status": replica.state, "restarts": replica.restarts, "last_error": replica.last_error or None}
            for replica in (state.service.replicas if state.service else ())
        ]
        return json_response({"status": state.status, "replicas": replicas}, 200 if state.accepts_requests else 503)

    @app.get("/health/live")
    async def live() -> dict[str, str]:
        """Answer 200 as long as the server's own process runs, even while its workers load."""
        return {"status": "alive"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY})

    app.openapi().setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return app
