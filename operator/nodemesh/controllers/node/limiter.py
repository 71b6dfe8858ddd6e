"""Spreads a revision's applies out, since each host answers with a TLS handshake."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

_LANES = 64
# A host that is slow or hung holds its lane no longer than this,
_TURN_SECONDS = 0.25
# and this for each member that it is sent: the time at about 2 Mbit/s.
_SECONDS_PER_MEMBER = 0.001


class ApplyLimiter:
    def __init__(self) -> None:
        self._lanes = asyncio.Semaphore(_LANES)

    @contextlib.asynccontextmanager
    async def turn(self, members: int) -> AsyncIterator[None]:
        await self._lanes.acquire()
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        turn.add_done_callback(lambda _: self._lanes.release())
        timer = turn.get_loop().call_later(
            _TURN_SECONDS + members * _SECONDS_PER_MEMBER, turn.cancel
        )
        try:
            yield
        finally:
            timer.cancel()
            turn.cancel()
