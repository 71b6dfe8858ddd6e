"""The agent's end of streams. Each has a connection of its own, beside the one for commands."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Awaitable

from nodemesh.agent.connection.gateway import GatewayClient
from nodemesh.agent.core.failures import explain
from nodemesh.agent.core.subsystem import StreamHandler
from nodemesh.errors import NodemeshError, one_line
from nodemesh.protocol.messages import OpenStream
from nodemesh.protocol.streams import Outcome
from nodemesh.streams import Stream

log = logging.getLogger(__name__)


async def open_stream(
    gateway: GatewayClient,
    tls: ssl.SSLContext,
    command: OpenStream,
    handler: StreamHandler,
    tasks: asyncio.TaskGroup,
) -> None:
    """Return once the gateway has been reached. The handler then runs in the background."""
    connection = contextlib.AsyncExitStack()
    socket = await connection.enter_async_context(gateway.connect_stream(tls, command.token))

    async def serve() -> None:
        with contextlib.suppress(NodemeshError):
            async with connection, Stream.over(socket) as stream:
                log.info("stream %s: %s", command.name, one_line(command.description))
                ending = await _until_closed(stream, handler(stream, command))
                summary = ending.summary if isinstance(ending, Outcome) else ending
                log.info("stream %s ended: %s", command.name, summary)
                await stream.finish(ending)

    tasks.create_task(serve())


async def _until_closed(stream: Stream, handler: Awaitable[Outcome]) -> Outcome | str:
    """Return the handler's outcome or why it failed. It is cancelled if the user goes."""
    work, closed = asyncio.ensure_future(handler), asyncio.create_task(stream.closed.wait())
    try:
        await asyncio.wait([work, closed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        closed.cancel()
        await asyncio.wait([work, closed])
    if work.cancelled():
        return "the user's connection ended first"
    try:
        return work.result()
    except Exception as error:  # noqa: BLE001
        return explain(error)
