"""Spreads a revision's applies out, since each host answers with a TLS handshake."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_LANES = 64
# A host that is slow or hung holds its lane no longer than this,
_TURN_SECONDS = 0.25
# and this for each member that it is sent: the time at about 2 Mbit/s.
_SECONDS_PER_MEMBER = 0.001


class ApplyLimiter:
    def __init__(self) -> None:
        self._lanes = asyncio.Semaphore(_LANES)

    async def run(self, work: Callable[[], Awaitable[T]], members: int) -> T:
        await self._lanes.acquire()
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        turn.add_done_callback(lambda _: self._lanes.release())
        timer = turn.get_loop().call_later(
            _TURN_SECONDS + members * _SECONDS_PER_MEMBER, turn.cancel
        )
        try:
            return await work()
        finally:
            timer.cancel()
            turn.cancel()
