"""`diptych serve`."""

import logging
import os
import socket
from typing import Annotated, Any

import typer

from diptych.cli import vllm_omni_flags
from diptych.cli.flags import ModelArgument, ModelFlag, for_launch, given, one_model, with_flags
from diptych.cli.running import follow
from diptych.config.options import Options
from diptych.config.torchrun import is_follower
from diptych.errors import InputError
from diptych.server.settings import Settings


@with_flags(Options)
@with_flags(Settings)
def serve(
    context: typer.Context,
    name: ModelArgument = None,
    model: ModelFlag = None,
    lora_modules: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="An adapter to offer; repeat for more."),
    ] = None,
    underscored: Annotated[list[str] | None, typer.Option("--lora_modules", hidden=True)] = None,
    **flags: Any,
) -> None:
    """Serve OpenAI's routes for images and chat, and a page to try them."""
    lora_modules = [*(lora_modules or ()), *(underscored or ())]
    if lora_modules and name and "=" in name:
        raise InputError(
            f"Repeat the flag for each adapter, as in --lora-modules {lora_modules[0]} --lora-modules {name}."
        )
    model = one_model(name, model)
    own, key = given(Settings, flags), os.environ.get("DIPTYCH_API_KEY") or None
    settings = Settings.model_validate(
        {"api_key": key, "lora_modules": ",".join(lora_modules)} | vllm_omni_flags.server_settings(own)
    )
    context.obj.as_json = settings.json_logs
    logging.getLogger("uvicorn").addHandler(context.obj)
    vllm_omni_flags.warn_of_server_flags(own)
    options = for_launch(given(Options, flags))
    if is_follower():
        follow(model, options)
        return
    if (folder := settings.allowed_local_media_path) is not None and not os.path.isdir(folder):
        raise InputError(f"--allowed-local-media-path is {folder}, which is no folder.")
    with _listen(settings) as listener:
        from diptych.server import process

        process.serve(listener, model, options, settings)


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
