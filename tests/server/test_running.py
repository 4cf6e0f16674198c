"""Waiting for a request's events: neither a disconnect nor the deadline may be missed while events arrive."""

import asyncio
import time

import pytest

from diptych.server.running import _next_event


async def endless():
    while True:
        yield None


@pytest.mark.parametrize("turns", range(1, 9))
def test_a_cancellation_is_not_lost_at_any_turn_of_the_event_loop(turns):
    async def read(events):
        for _ in range(100):
            await _next_event(events, time.monotonic() + 60)

    async def is_cancelled():
        task = asyncio.create_task(read(endless()))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(is_cancelled())


def test_the_deadline_holds_while_events_are_queued():
    with pytest.raises(TimeoutError):
        asyncio.run(_next_event(endless(), time.monotonic() - 1))
