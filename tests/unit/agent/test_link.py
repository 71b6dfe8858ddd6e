"""Commands that an agent does not know, or that raise, cost no connection."""

import asyncio
import contextlib
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import test_utils, web
from msgspec.structs import replace

from nodemesh.agent.connection import link
from nodemesh.agent.core.repair import Repairer
from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.api.base import Key
from nodemesh.gateway.session import ProtocolError, Session, receive
from nodemesh.protocol.messages import Command, Done, Ping, Survey, Welcome
from tests.support.simulated import new_public_key
from tests.support.steps import MemoryHost, in_a_loop


class Teleport(Command):
    """A command of a later release."""


async def succeed(_):
    return None


async def crash(_):
    raise KeyError


@contextlib.asynccontextmanager
async def connected(folder):
    """The gateway's session with the agent's link, over a WebSocket on loopback."""
    sessions = asyncio.Queue()

    async def accept(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        hello = await receive(socket)
        session = Session(Key("team", "me"), "", hello, socket, request.transport, None)
        await session.tell(Welcome())
        sessions.put_nowait(session)
        with contextlib.suppress(Exception):
            await session.listen(print, print)
        return socket

    app, machine = web.Application(), MemoryHost(folder)
    app.router.add_get("/", accept)
    await machine.start()
    async with (
        test_utils.TestServer(app) as server,
        aiohttp.ClientSession() as http,
        asyncio.TaskGroup() as tasks,
    ):
        context = AgentContext(folder, frozenset(), tasks, None)
        context.reporter.post(keys=(new_public_key(),))
        gateway = SimpleNamespace(
            connect=lambda _: http.ws_connect(server.make_url("/")),
            route=SimpleNamespace(proxied=False),
        )
        repairer = Repairer(machine.host, context.repair_requested)
        agent = link.Link(gateway, machine.host, repairer, context, {Ping: succeed, Survey: crash})
        serving = tasks.create_task(agent.serve(SimpleNamespace(tls=None, node="me"), print))
        yield await sessions.get()
        serving.cancel()


@pytest.fixture(autouse=True)
def no_uplinks(monkeypatch):
    monkeypatch.setattr(link, "uplink_addresses", lambda address: (address,))


@pytest.mark.parametrize(
    ("command", "error"),
    [(Teleport, "cannot read the command Teleport; upgrade"), (Survey, "a bug raised KeyError")],
)
@in_a_loop
async def test_the_agent_refuses_and_stays_connected(tmp_path, command, error):
    async with connected(tmp_path) as session:
        assert session.hello.protocol == 1  # The released gateway admits no other.
        with pytest.raises(ProtocolError, match=error):
            await session.ask(command, Done, 30)
        await session.ask(Ping, Done, 30)


@in_a_loop
async def test_a_released_agent_is_never_sent_a_command_at_which_it_would_hang_up(tmp_path):
    async with connected(tmp_path) as session:
        session.hello = replace(session.hello, newest_protocol=0)
        with pytest.raises(ProtocolError, match="does not know the command Teleport"):
            await session.ask(Teleport, Done, 30)
        await session.ask(Ping, Done, 30)
