"""One connection to the gateway: introduce the host, then carry out commands."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

import aiohttp
from msgspec.structs import replace

from nodemesh import __version__
from nodemesh.agent.connection.gateway import (
    DuplicateIdentityError,
    GatewayClient,
    RefusedError,
    UnreachableError,
)
from nodemesh.agent.connection.identity import Identity
from nodemesh.agent.connection.uplinks import uplink_addresses
from nodemesh.agent.core.failures import explain
from nodemesh.agent.core.host import Host, RolledBackError
from nodemesh.agent.core.repair import Repairer
from nodemesh.agent.core.subsystem import AgentContext, Handlers
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.protocol import codec, messages, parts
from nodemesh.protocol.messages import (
    Answer,
    Apply,
    Command,
    Done,
    Drift,
    Failed,
    Hello,
    Inspect,
    Inspected,
    Leave,
    Left,
    Message,
    News,
    Pause,
    Refusal,
    Unreadable,
    Welcome,
)
from nodemesh.protocol.report import Report

log = logging.getLogger(__name__)

Socket = aiohttp.ClientWebSocketResponse

_WELCOME_TIMEOUT = 15
_DRIFT_EVERY = 1
_REPORTS_EVERY = 0.1
_UNKNOWN = f"the agent ({__version__}) cannot read the command {{}}; upgrade nodemesh on the host"


async def _send(socket: Socket, message: Message) -> None:
    with contextlib.suppress(ConnectionError):  # The reader finds out, and ends the connection.
        await socket.send_bytes(codec.encode(message))


async def _receive(socket: Socket) -> Message | Unreadable:
    joiner, data = parts.Joiner(), None
    while data is None:
        frame = await socket.receive()
        if frame.type is not aiohttp.WSMsgType.BINARY:
            raise UnreachableError("the connection to the gateway ended")
        data = joiner.take(frame.data)
    message = messages.read_from_gateway(data)
    if isinstance(message, Refusal):
        kind = DuplicateIdentityError if message.rival else RefusedError
        raise kind(f"the gateway refused: {one_line(message.reason)}")
    return message


class Link:
    def __init__(
        self,
        gateway: GatewayClient,
        host: Host,
        repairer: Repairer,
        context: AgentContext,
        handlers: Handlers,
    ) -> None:
        self._gateway = gateway
        self._host = host
        self._repairer = repairer
        self._context = context
        self._tasks = context.tasks
        self._handlers = handlers
        self._sent_report = Report()
        self._run_id = secrets.token_hex(8)

    async def serve(self, identity: Identity, on_welcome: Callable[[], None]) -> None:
        """Always ends by raising why the connection did."""
        async with self._host.lock:
            pass  # An apply that is under way must end first: Hello tells its outcome.
        async with self._gateway.connect(identity.tls) as socket:
            async with asyncio.timeout(_WELCOME_TIMEOUT):
                await _send(socket, self._hello(identity, socket))
                if not isinstance(await _receive(socket), Welcome):
                    raise UnreachableError("the gateway sent no welcome")
            self._host.rollback = None
            on_welcome()
            drift = self._tasks.create_task(self._send_drift(socket))
            reports = self._tasks.create_task(self._send_reports(socket))
            try:
                while True:
                    await self._handle(identity, socket, await _receive(socket))
            finally:
                drift.cancel()
                reports.cancel()

    def _hello(self, identity: Identity, socket: Socket) -> Hello:
        host, state = self._host, self._host.state
        local = socket.get_extra_info("sockname")
        if local is None:
            raise UnreachableError("the connection to the gateway ended")
        self._context.reporter.post(
            addresses=uplink_addresses(local[0]), proxied=self._gateway.route.proxied
        )
        return Hello(
            protocol=messages.OLDEST_PROTOCOL,
            newest_protocol=messages.PROTOCOL_VERSION,
            node=identity.node,
            version=__version__,
            run_id=self._run_id,
            capabilities={subsystem.name: subsystem.version for subsystem in host.subsystems}
            | {permission.value: 1 for permission in self._context.allowed},
            public_key=self._context.reporter.report.keys[0],
            address=local[0].partition("%")[0],
            holds=state.holds.position if state.holds else None,
            newest=state.newest.position if state.newest else None,
            rollback=host.rollback,
            drift=self._repairer.remaining,
            report=self._latest_report(),
        )

    def _latest_report(self) -> Report:
        self._sent_report = self._context.reporter.report
        return self._sent_report

    async def _send_drift(self, socket: Socket) -> None:
        while True:
            await _send(socket, await self._repairer.next_drift())
            await asyncio.sleep(_DRIFT_EVERY)

    async def _send_reports(self, socket: Socket) -> None:
        while True:
            await self._context.reporter.until(lambda report: report != self._sent_report)
            await _send(socket, News(self._latest_report()))
            await asyncio.sleep(_REPORTS_EVERY)

    async def _handle(
        self, identity: Identity, socket: Socket, message: Message | Unreadable
    ) -> None:
        match message:
            case Pause() if message.paused != self._repairer.paused:
                self._repairer.paused = message.paused
                log.info("local repair %s", "is paused" if message.paused else "goes on")
            case Unreadable(id=int(number)):
                await _send(socket, Failed(number, _UNKNOWN.format(message.type)))
            case Command():
                # A command outlives its connection, which it may itself have cut.
                self._tasks.create_task(self._answer(identity, socket, message))

    async def _answer(self, identity: Identity, socket: Socket, command: Command) -> None:
        try:
            answer = await self._run(identity, command) or Done(command.id)
        except RolledBackError:
            await socket.close()  # The next Hello says why.
            return
        except Exception as error:  # noqa: BLE001
            answer = Failed(command.id, explain(error))
        await _send(socket, answer)

    async def _run(self, identity: Identity, command: Command) -> Answer | None:
        match command:
            case Apply():
                async with self._host.lock:
                    applied = await self._host.apply(*identity.owner, command)
                if applied.error is None and all(step.error is None for step in applied.steps):
                    self._repairer.note(Drift())
                return replace(applied, report=self._latest_report())
            case Inspect():
                return Inspected(command.id, await self._host.inspect())
            case Leave():
                return await self._leave(command)
        return await self._handlers[type(command)](command)

    async def _leave(self, command: Leave) -> Left:
        try:
            async with self._host.lock:
                verified = await self._host.leave()
        except (HostError, OSError) as error:
            return Left(command.id, error=explain(error))
        self._repairer.note(Drift())
        log.info("left the mesh: %s", "; ".join(verified))
        return Left(command.id, verified)
