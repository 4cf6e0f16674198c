"""`diptych serve`."""

import logging
import os
import socket
from typing import Annotated, Any

import typer

from diptych.cli import foreign
from diptych.cli.flags import for_launch, given, with_flags
from diptych.cli.running import follow
from diptych.errors import InputError
from diptych.launcher import is_follower
from diptych.options import Options
from diptych.server.settings import Settings


@with_flags(Options)
@with_flags(Settings)
def serve(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="A folder or a hub id. By default the built-in demonstration model."),
    ] = None,
    **flags: Any,
) -> None:
    """Serve OpenAI's routes for images and chat, and a page to try them."""
    if name and model and name != model:
        raise InputError(f"Two models are named, {name} and {model}; keep one.")
    own, key = given(Settings, flags), os.environ.get("DIPTYCH_API_KEY") or None
    settings = Settings.model_validate({"api_key": key} | foreign.server_settings(own))
    context.obj.as_json = settings.json_logs
    logging.getLogger("uvicorn").addHandler(context.obj)
    foreign.warn_of_server_flags(own)
    options = for_launch(given(Options, flags))
    if is_follower():
        follow(name or model, options)
        return
    if (folder := settings.allowed_local_media_path) is not None and not os.path.isdir(folder):
        raise InputError(f"--allowed-local-media-path is {folder}, which is no folder.")
    with _listen(settings) as listener:
        from diptych.server import process

        process.serve(listener, name or model, options, settings)


def _listen(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {reason}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's last part could wait 40 ms
    return listener
