"""Serves the zone file that is its argument, over UDP and TCP, and forwards the rest.

Two further arguments name the paths at which it, and its predecessor, hand their sockets over.
"""

import asyncio
import contextlib
import hashlib
import os
import signal
import socket
import sys
import time
from ipaddress import IPv4Address
from pathlib import Path

import dns.asyncbackend
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdata
import dns.rdatatype

from nodemesh.agent.features.discovery import serf
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.nameserver import forwarding, handover
from nodemesh.agent.nameserver.records import Records
from nodemesh.agent.nameserver.zone import FORMAT_VERSION, Zone
from nodemesh.errors import NodemeshError
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import NAME_SERVER_PORT

_AT_ONCE = 256  # Of each: forwarded queries, and TCP clients.
_CLIENT_TIMEOUT = 10
_LARGEST_DATAGRAM = 1232
_FINISH_SECONDS = 4  # The agent kills it after five.
_GOSSIP_AGE = 0.3
_GOSSIP_TIMEOUT = 0.5


def _refusal(query: dns.message.Message, code: dns.rcode.Rcode) -> dns.message.Message:
    response = dns.message.make_response(query)
    response.set_rcode(code)
    return response


class Server:
    def __init__(self, path: Path, tasks: asyncio.TaskGroup) -> None:
        self._path, self._tasks = path, tasks
        self._members: dict[str, serf.GossipMember] = {}
        self._forwarding = self._clients = self._datagrams = 0
        self._asking, self._asked = asyncio.Lock(), 0.0
        self._file: object = None
        self._refresh()

    def _refresh(self) -> None:
        facts = self._path.stat()
        if self._file != (facts.st_ino, facts.st_mtime_ns):
            data = self._path.read_bytes()
            self.zone = codec.decode_stored(data, Zone, FORMAT_VERSION)
            self._digest = hashlib.sha256(data).hexdigest()
            self._file = (facts.st_ino, facts.st_mtime_ns)
            self._records: Records | None = None

    async def _ask_gossip(self) -> None:
        """Poll Serf, since it delays events by seconds. If it is down, keep its last answer."""
        async with self._asking:
            if time.monotonic() - self._asked > _GOSSIP_AGE:
                with contextlib.suppress(HostError, TimeoutError):
                    async with (
                        asyncio.timeout(_GOSSIP_TIMEOUT),
                        serf.Client.connect(self.zone.rpc_key) as client,
                    ):
                        if (members := await client.members()) != self._members:
                            self._members, self._records = members, None
                self._asked = time.monotonic()

    async def _respond(self, data: bytes, client: str, *, stream: bool) -> bytes | None:
        """A query that cannot be read gets no answer."""
        try:
            query = dns.message.from_wire(data)
        except (dns.exception.DNSException, ValueError):
            return None
        if query.flags & dns.flags.QR:
            return None
        if any(question.rdtype != dns.rdatatype.TXT for question in query.question):
            await self._ask_gossip()
        with contextlib.suppress(NodemeshError):  # The file may be meant for its successor.
            self._refresh()
        self._records = self._records or Records(self.zone, self._digest, self._members)
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            response = _refusal(query, dns.rcode.NOTIMP)
        else:
            response = self._records.answer(query, IPv4Address(client)) or await self._forward(
                query, client
            )
        size = 65535 if stream else min(max(query.payload, 512), _LARGEST_DATAGRAM)
        return response.to_wire(max_size=size, prefer_truncation=True, prepend_length=stream)

    async def _forward(self, query: dns.message.Message, client: str) -> dns.message.Message:
        if not self.zone.forwards_for(IPv4Address(client)) or self._forwarding >= _AT_ONCE:
            return _refusal(query, dns.rcode.REFUSED)
        self._forwarding += 1
        try:
            response = await forwarding.forward(query, str(self.zone.address))
        finally:
            self._forwarding -= 1
        return response or _refusal(query, dns.rcode.SERVFAIL)

    def receive(self, datagrams: socket.socket) -> None:
        with contextlib.suppress(OSError):  # Another server on this socket may have been quicker.
            self._tasks.create_task(self._reply(datagrams, *datagrams.recvfrom(65535)))

    async def _reply(self, datagrams: socket.socket, data: bytes, sender: tuple[str, int]) -> None:
        self._datagrams += 1
        with contextlib.suppress(dns.exception.DNSException):
            if response := await self._respond(data, sender[0], stream=False):
                with contextlib.suppress(OSError):
                    datagrams.sendto(response, sender)
        self._datagrams -= 1

    async def finish(self) -> None:
        """Wait for the answers that are under way."""
        for _ in range(_FINISH_SECONDS * 20):
            await asyncio.sleep(1 / 20)
            if not (self._datagrams or self._clients):
                return

    async def serve_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._clients += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while self._clients <= _AT_ONCE:
                async with asyncio.timeout(_CLIENT_TIMEOUT):
                    data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                    client = writer.get_extra_info("peername")[0]
                    with contextlib.suppress(dns.exception.DNSException):
                        writer.write(await self._respond(data, client, stream=True) or b"")
                    await writer.drain()
        self._clients -= 1


def _become(user: int) -> None:
    # Python may be installed where this user cannot read, so everything is imported first.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    "x".encode("idna")
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def _bind(address: tuple[str, int]) -> list[socket.socket]:
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    datagrams.bind(address)
    return [datagrams, socket.create_server(address)]


async def _serve(path: Path, own: Path | None = None, predecessor: Path | None = None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    async with asyncio.TaskGroup() as tasks:
        server = Server(path, tasks)
        address = (str(server.zone.address), NAME_SERVER_PORT)
        inherited = handover.take(predecessor, address) if predecessor else []
        datagrams, streams = sockets = inherited or _bind(address)
        successors = handover.listen(own) if own else None
        _become(path.stat().st_uid)
        datagrams.setblocking(False)
        loop.add_reader(datagrams, server.receive, datagrams)
        await asyncio.start_server(server.serve_stream, sock=streams)
        if successors:
            loop.add_reader(successors, handover.give, successors, sockets)
        await stop.wait()
        for each in sockets:  # What comes from now on is left to the successor.
            loop.remove_reader(each)
        await server.finish()
        sys.exit()


if __name__ == "__main__":
    try:
        asyncio.run(_serve(*map(Path, sys.argv[1:])))
    except* OSError as errors:
        print(errors.exceptions[0], file=sys.stderr)
    sys.exit(1)
