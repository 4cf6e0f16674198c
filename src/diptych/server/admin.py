"""The routes that change the engine. They exist only with `--admin-key`, and need that key."""

from typing import TypeVar

from fastapi import APIRouter, Depends, Request

from diptych.server.parsing.bodies import read_body
from diptych.server.replies.errors import HttpError
from diptych.server.state import ServerState
from diptych.utils.validation import Checked

Body = TypeVar("Body", bound=Checked)


def admin_routes(state: ServerState) -> APIRouter:
    """Return the routes. `Guard` checks the key for their paths, and keeps them out of the queue of requests."""
    router = APIRouter(dependencies=[Depends(_require_checked_key)], tags=["admin"])
    return router  # noqa: RET504


async def read_fields(http: Request, kind: type[Body], state: ServerState) -> Body:
    """Return the body of a request to an admin route. An empty one has no fields."""
    data = http.state.context.take_body()
    return kind.model_validate(await read_body(data, http.scope, state.settings) if data.strip() else {})


async def _require_checked_key(http: Request) -> None:
    """Refuse a spelling of a path that the router matches and `Guard` does not, such as with a trailing newline."""
    if not http.state.context.is_admin:
        raise HttpError(404, "no_such_route", "There is no such route. /docs lists the routes.")
