"""Follows a request on ComfyUI's page: the progress bar, previews, the text on the node, and Cancel."""

import contextlib
import html
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.model_management as comfy_memory
import comfy.utils

from diptych.errors import DiptychError
from diptych.result import Preview, Progress, Result, TextDelta

log = logging.getLogger("diptych")

_POLL_SECONDS = 0.05
_TEXT_SECONDS = 0.1  # between updates of the text, each of which sends all of it
_PREVIEW_SIDE = 512


def show(node_id: str | None, lines: Iterable[str]) -> None:
    """Show text on a node. The page reads it as HTML."""
    if node_id is not None and (text := "\n".join(filter(None, lines))):
        from server import PromptServer  # here, since a script that uses ComfyUI as a library has no server

        PromptServer.instance.send_progress_text(html.escape(text), node_id)


def follow(stream: Any, node_id: str | None, number: int = 0, count: int = 1) -> Result:
    """Show the events of a node's request `number` of `count`, and return its result.

    After Cancel, the request is cancelled and this raises ComfyUI's own exception.
    """
    bar, text, shown_at = comfy.utils.ProgressBar(count), "", 0.0
    done, total = number, count
    with contextlib.closing(stream), _closed_on_cancel(stream):
        for event in stream:
            match event:
                case Progress():
                    done, total = number * event.total + event.step, count * event.total
                    bar.update_absolute(done, total)
                case Preview():
                    bar.update_absolute(done, total, ("JPEG", event.image.convert("RGB"), _PREVIEW_SIDE))
                case TextDelta():
                    text += event.text
                    if time.monotonic() - shown_at > _TEXT_SECONDS:
                        show(node_id, [text])
                        shown_at = time.monotonic()
                case Result():
                    return event
    comfy_memory.throw_exception_if_processing_interrupted()
    raise DiptychError("The request ended without a result; run the workflow again.")


def report(node_id: str | None, text: str, warnings: Iterable[str]) -> None:
    """Show a node's final text, and log its warnings too."""
    warnings = list(dict.fromkeys(warnings))
    for warning in warnings:
        log.warning("%s", warning)
    show(node_id, [*(f"Warning: {warning}" for warning in warnings), text])


@contextlib.contextmanager
def _closed_on_cancel(stream: Any) -> Iterator[None]:
    """Watch for Cancel in a thread, since no event arrives while a request waits or decodes image tokens."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            if comfy_memory.processing_interrupted():
                stream.close()
                return

    threading.Thread(target=watch, name="diptych-cancel", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
