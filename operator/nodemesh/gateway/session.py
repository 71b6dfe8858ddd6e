"""One agent's connection: commands out, answers and notices in."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import WSMsgType, web
from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError, one_line
from nodemesh.protocol import codec, messages, parts
from nodemesh.protocol.messages import Command, Drift, Hello, Message, Unreadable
from nodemesh.protocol.reach import is_public
from nodemesh.protocol.report import Report
from nodemesh.ratelimit import RateLimit

A = TypeVar("A", bound=messages.Answer)

_NOTICES_PER_SECOND = 20
_NOTICE_BURST = 100


class DisconnectedError(Exception):
    """The connection ended with a command unanswered. That is no fault of the node's."""


class ProtocolError(NodemeshError):
    """The agent said something that makes no sense, or could not do as it was asked."""


class CommandRefusedError(ProtocolError):
    """The agent answered that it did not do as it was asked."""


async def receive(socket: web.WebSocketResponse) -> Message | Unreadable:
    try:
        frame = await socket.receive()
    except ConnectionError:  # From answering a ping.
        raise DisconnectedError from None
    if frame.type is WSMsgType.TEXT:
        raise ProtocolError("the agent sent nonsense: a text frame")
    if frame.type is not WSMsgType.BINARY:
        raise DisconnectedError
    try:
        return messages.read_from_agent(frame.data)
    except codec.MalformedError as error:
        raise ProtocolError(f"the agent sent nonsense: {error}") from None


def _public_address(remote: str | None) -> str | None:
    """A private address would be a load balancer's, or of no use to anyone else."""
    address = remote and remote.partition("%")[0].removeprefix("::ffff:")
    return address if address and is_public(address) else None


@dataclass(eq=False)
class Session:
    key: Key
    identity: str
    hello: Hello  # Its report is kept current.
    socket: web.WebSocketResponse
    transport: asyncio.Transport
    remote: str | None

    def __post_init__(self) -> None:
        self._seen_from = None if self.report.proxied else _public_address(self.remote)
        self._update_report(self.report)
        self.closed = False
        self._sending = asyncio.Lock()
        self._ids = itertools.count(1)
        self._waiting: dict[int, asyncio.Queue[Message | Unreadable | Exception]] = {}

    @property
    def report(self) -> Report:
        return self.hello.report

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def _update_report(self, report: Report) -> None:
        self.hello = replace(self.hello, report=replace(report, seen_from=self._seen_from))

    async def tell(self, message: Message) -> None:
        async with self._sending:
            try:
                for part in parts.split(codec.encode(message)):
                    await self.socket.send_bytes(part)
            except ConnectionError:
                raise DisconnectedError from None
            except asyncio.CancelledError:
                self.abort()  # The agent could not read anything after half a message.
                raise

    async def ask(self, build: Callable[[int], Command], expected: type[A], timeout: float) -> A:
        if self.closed:
            raise DisconnectedError
        command = build(next(self._ids))
        if self.hello.protocols[-1] == 1 and not isinstance(command, messages.Protocol1Command):
            raise CommandRefusedError(
                f"{self.key.name}: the agent ({self.hello.version}) does not know the command "
                f"{type(command).__name__}; upgrade nodemesh on the host"
            )
        inbox = self._waiting[command.id] = asyncio.Queue()
        try:
            async with asyncio.timeout(timeout):
                await self.tell(command)
                answer = await inbox.get()
        finally:
            del self._waiting[command.id]
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, messages.Failed):
            raise CommandRefusedError(f"{self.key.name}: {one_line(answer.error)}")
        if isinstance(answer, Unreadable):
            raise ProtocolError(
                f"cannot read the agent's answer {one_line(answer.type)}; if the agent "
                f"({self.hello.version}) is newer than the operator, upgrade the operator"
            )
        if not isinstance(answer, expected):
            raise ProtocolError(
                f"the agent sent nonsense: {type(answer).__name__} "
                f"in answer to {type(command).__name__}"
            )
        return answer

    async def listen(
        self, on_drift: Callable[[Drift], None], on_report: Callable[[Report, Report], None]
    ) -> None:
        """Serve the connection until it ends."""
        unasked = RateLimit(_NOTICES_PER_SECOND, _NOTICE_BURST)
        ending: Exception = DisconnectedError()
        try:
            while True:
                message = await receive(self.socket)
                inbox = self._waiting.get(getattr(message, "id", 0))
                if inbox and inbox.empty():
                    inbox.put_nowait(message)
                elif not unasked.allows():
                    raise ProtocolError("the agent sent too many messages")
                if isinstance(message, Drift):
                    on_drift(message)
                if isinstance(message, messages.News | messages.Applied):
                    before = self.report
                    self._update_report(message.report)
                    if self.report != before:
                        on_report(before, self.report)
        except ProtocolError as error:
            ending = error
            raise
        finally:
            self.closed = True
            for inbox in self._waiting.values():
                inbox.put_nowait(ending)

    def abort(self) -> None:
        self.closed = True
        self.transport.abort()
