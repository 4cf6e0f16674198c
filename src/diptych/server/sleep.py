"""Puts a server's engine to sleep and wakes it: for the admin routes, and by itself with `--idle-sleep`."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from diptych.engine.core import EngineCore
from diptych.engine.sleep import Sleep, WakeUp
from diptych.errors import CheckpointError, DiptychError, OutOfMemoryError, UnavailableError

log = logging.getLogger("diptych")

_CHECK_SECONDS = 0.1


class SleepControl:
    """Orders all sleeping and waking of one server. Only its event loop uses it."""

    def __init__(self) -> None:
        self.is_idle = False  # the engine sleeps by itself, or is about to, so a request may wake it
        self._lock = asyncio.Lock()
        self._last_busy = time.monotonic()

    async def sleep(self, core: EngineCore, level: int) -> dict[str, Any]:
        """Sleep until the operator wakes the engine, and return the command's reply."""
        async with self._lock:
            reply = await asyncio.wrap_future(core.command(Sleep(level)))
            self.is_idle = False
        return reply

    async def wake_up(self, core: EngineCore) -> bool:
        """Wake the engine, and return whether it was asleep."""
        async with self._lock:
            return await self._wake_up(core)

    async def wake_if_idle(self, core: EngineCore) -> None:
        """Wake an engine that has gone to sleep by itself. Call this before anything that needs its weights."""
        self._last_busy = time.monotonic()
        if not self.is_idle:
            return
        async with self._lock:
            await self._end_idle_sleep(core)

    @contextlib.asynccontextmanager
    async def kept_awake(self, core: EngineCore) -> AsyncIterator[None]:
        """Wake an engine that has gone to sleep by itself, and put off all sleeping until this context ends."""
        async with self._lock:
            await self._end_idle_sleep(core)
            try:
                yield
            finally:
                self._last_busy = time.monotonic()

    async def sleep_when_idle(self, seconds: float, unused_engine: Callable[[], EngineCore | None]) -> None:
        """Sleep whenever the engine has been unused for `seconds`. This runs until it is cancelled.

        `unused_engine` returns None while the engine has requests, or is not ready.
        """
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            async with self._lock:
                if (core := unused_engine()) is None:
                    self._last_busy = time.monotonic()
                elif not core.sleep_level and time.monotonic() - self._last_busy > seconds:
                    self.is_idle = True
                    await self._fall_asleep(core, seconds)

    async def _fall_asleep(self, core: EngineCore, seconds: float) -> None:
        try:
            try:
                await asyncio.wrap_future(core.command(Sleep(1)))
            except OutOfMemoryError:
                log.warning("The host has no room for the weights, so the next request will read them again.")
                await asyncio.wrap_future(core.command(Sleep(2)))
        except DiptychError as error:
            log.warning("The idle engine stays awake. %s", error)
            self.is_idle, self._last_busy = False, time.monotonic()
        else:
            log.info("Asleep after %g s without a request.", seconds)

    async def _end_idle_sleep(self, core: EngineCore) -> None:
        try:
            if self.is_idle:
                await self._wake_up(core)
        except OutOfMemoryError as error:  # the request is not at fault, and may succeed later
            raise UnavailableError(str(error)) from None
        except CheckpointError:  # it can never wake, so /health must not call it ready
            self.is_idle = False
            raise

    async def _wake_up(self, core: EngineCore) -> bool:
        was_asleep, began = bool(core.sleep_level), time.monotonic()
        if was_asleep:
            await asyncio.wrap_future(core.command(WakeUp()))
            log.info("Woke up in %.1f s.", time.monotonic() - began)
        self.is_idle, self._last_busy = False, time.monotonic()
        return was_asleep
