"""Waiting for an event, but only for so long."""

import asyncio
import contextlib


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Return whether the event was set in time. The caller clears it. None waits without limit."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False
