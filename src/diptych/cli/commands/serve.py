"""`diptych serve`: checks the flags, opens the port and starts the server."""

import gc
import json
import logging
import os
import socket
import ssl
import sys
from typing import Any

import typer

from diptych.cli.arguments.flags import ModelArgument, ModelFlag, checked_options, given_values, one_model, with_flags
from diptych.cli.arguments.open_flags import KEY_FLAGS, ServeExtras
from diptych.cli.runs.runner import run_follower
from diptych.config.dialects.vllm_omni_flags import SERVER_FLAGS, server_warnings
from diptych.config.options import Options
from diptych.config.torchrun import is_follower
from diptych.errors import DiptychError, InputError
from diptych.server.settings import Settings


@with_flags(Options)
@with_flags(Settings)
def serve(context: typer.Context, name: ModelArgument = None, model: ModelFlag = None, **flags: Any) -> None:
    """Serve an OpenAI-compatible API and a web page.

    The routes for image generation, image editing and chat are under /v1. Example: diptych serve
    Tongyi-MAI/Z-Image-Turbo
    """
    if sys.platform == "win32":
        raise InputError("diptych serve needs Linux; on Windows, run it in WSL.")
    extras: ServeExtras = context.meta["extras"]
    server_flags, preceding_flag = given_values(Settings, flags), None
    if (model := one_model(name, model)) is None:
        model, preceding_flag = extras.take_model(server_flags)
    settings = _settings(server_flags)
    context.obj.as_json, context.obj.secrets = settings.json_logs, settings.all_keys
    logging.getLogger("uvicorn").addHandler(context.obj)
    for warning in (*server_warnings(server_flags), *extras.warnings):
        logging.getLogger("diptych").warning("%s", warning)
    options = checked_options(given_values(Options, flags))
    try:
        if is_follower():
            run_follower(model, options)
        else:
            _run_server(model, options, settings)
    except DiptychError as error:
        if model and preceding_flag:  # it may have been meant as a key
            stand_in = f"(the last value of {preceding_flag}, taken for the model)"
            raise type(error)(str(error).replace(model, stand_in)) from None
        raise


def _settings(flags: dict[str, Any]) -> Settings:
    values = {name: value for name, value in flags.items() if name not in SERVER_FLAGS}
    for name in KEY_FLAGS:
        values.setdefault(name, os.environ.get(f"DIPTYCH_{name.upper()}") or None)
    values["lora_modules"] = ",".join(map(_lora_entry, flags.get("lora_modules", ())))
    values["allowed_media_domains"] = ",".join(flags.get("allowed_media_domains", ())) or None
    return Settings.model_validate(values)


def _run_server(model: str | None, options: dict[str, Any], settings: Settings) -> None:
    if (folder := settings.allowed_local_media_path) is not None and not os.path.isdir(folder):
        raise InputError(f"--allowed-local-media-path is {folder}, which is not a folder.")
    _check_tls(settings)
    with _listen(settings) as listener:
        gc.disable()  # the import makes a million objects that live forever, and collecting among them only slows it
        from diptych.server import process

        gc.freeze()
        gc.enable()
        process.serve(listener, model, options, settings)


def _lora_entry(text: str) -> str:
    """Return an entry of `--lora-modules` as NAME=PATH. vLLM also takes a JSON object."""
    if not text.lstrip().startswith("{"):
        return text
    try:
        entry = json.loads(text)
        return f"{entry['name']}={entry['path']}"
    except (ValueError, KeyError):
        raise InputError(
            f"--lora-modules has {text}, but it takes NAME=PATH, or JSON with a name and a path."
        ) from None


def _check_tls(settings: Settings) -> None:
    """Refuse TLS settings that uvicorn would fail on, before the model loads."""
    if settings.ssl_certfile is None:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
    except OSError as error:
        raise InputError(
            f"Cannot set up TLS ({error.strerror or error}). --ssl-certfile, --ssl-keyfile and --ssl-ca-certs should "
            "be PEM files, and the key should belong to the certificate and have no password."
        ) from None


def _listen(settings: Settings) -> socket.socket:
    """Open the server's socket. It is opened before the model loads, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {reason}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # otherwise a reply's end can wait 40 ms
    return listener
