"""The gossip engine, Serf: its command line, its RPC and what its tags carry."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator, Mapping
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Literal, Self

import msgpack
import msgspec

from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.mesh import GOSSIP_PORT, Assignment, Mesh
from nodemesh.protocol.report import GOSSIP_PROTOCOL, InstanceState

RPC_ADDRESS, RPC_PORT = IPv4Address("127.0.0.1"), 17373
ARGUMENTS = ("agent", "-config-file=/proc/self/fd/0")
# Go would keep caches for each of the host's cores.
ENVIRONMENT = {"GOMAXPROCS": "2"}
_TIMEOUT = 5
_JOIN_TIMEOUT = 12
# Tags hold 512 bytes, so only the start of an instance's ID is announced.
_ID_LENGTH = 6


def member_name(node: str, address: IPv4Address) -> str:
    """Serf refuses a known name at a new address, as when a node leaves and joins again."""
    return f"{node}@{address}"


def _first_key(mesh: Mesh) -> str:
    return mesh.first_gossip_key or mesh.gossip_key


def rpc_key(mesh: Mesh) -> str:
    """It outlasts rotations, since only a restart could change it. RPC is on loopback only."""
    return hmac.new(_first_key(mesh).encode(), b"rpc", "sha256").hexdigest()


def configuration(wanted: Assignment, keyring_file: Path | None = None) -> bytes:
    """With no file, this names the first key, and so stays the same through rotations."""
    first = {"encrypt_key": _first_key(wanted.mesh)}
    return msgspec.json.encode(
        {
            "node_name": member_name(wanted.node, wanted.me.address),
            "bind": f"{wanted.me.address}:{GOSSIP_PORT}",
            **({"keyring_file": str(keyring_file)} if keyring_file else first),
            "rpc_addr": f"{RPC_ADDRESS}:{RPC_PORT}",
            "rpc_auth": rpc_key(wanted.mesh),
            "tags": {"protocol": str(GOSSIP_PROTOCOL)},
            "disable_coordinates": True,
            "disable_name_resolution": True,
            "reconnect_interval": "5s",
            "log_level": "WARN",
        }
    )


def _short_id(instance: str, *, retiring: bool) -> str:
    return f"-{instance[: _ID_LENGTH - 1]}" if retiring else instance[:_ID_LENGTH]


def health_tag(states: Mapping[str, InstanceState]) -> str:
    return "".join(sorted(_short_id(k, retiring=s.retiring) for k, s in states.items() if s.ready))


class GossipMember(msgspec.Struct, frozen=True, rename="pascal"):
    name: str
    status: str
    tags: dict[str, str] | None = None

    @property
    def alive(self) -> bool:
        """A member that is `leaving` still answers probes, and may keep that status for ever.

        Serf saves a forced leave for five minutes and applies it to a member that returns. Only
        a later join by that member undoes it, and the member sees no reason to join.
        """
        protocol = (self.tags or {}).get("protocol")
        return self.status in ("alive", "leaving") and protocol == str(GOSSIP_PROTOCOL)

    @property
    def health(self) -> str:
        return (self.tags or {}).get("healthy", "")

    @property
    def stands_in(self) -> bool:
        """Whether this standby router carries its LANs."""
        return self.alive and bool((self.tags or {}).get("router"))

    def has_healthy(self, instance: str, *, retiring: bool = False) -> bool:
        listed = (self.health[i : i + _ID_LENGTH] for i in range(0, len(self.health), _ID_LENGTH))
        return self.alive and _short_id(instance, retiring=retiring) in listed


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        # Serf sends the bytes of an address as if they were text.
        self._messages = msgpack.Unpacker(unicode_errors="replace")

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, key: str) -> AsyncIterator[Self]:
        try:
            reader, writer = await asyncio.open_connection(str(RPC_ADDRESS), RPC_PORT)
            with contextlib.closing(writer):
                client = cls(reader, writer)
                await client._call("handshake", {"Version": 1})
                await client._call("auth", {"AuthKey": key})
                yield client
        except (OSError, ValueError) as error:
            raise HostError(f"Serf does not answer: {str(error) or 'timed out'}") from None

    async def members(self) -> dict[str, GossipMember]:
        answer = await self._call("members", answers=True)
        listed = msgspec.convert(answer.get("Members"), list[GossipMember])
        return {member.name: member for member in listed}

    async def announce(self, health: str) -> None:
        await self._call("tags", {"Tags": {"healthy": health}})

    async def announce_takeover(self, *, stands_in: bool) -> None:
        await self._call("tags", {"Tags": {"router": "1" if stands_in else ""}})

    async def join(self, address: IPv4Address) -> None:
        peers = {"Existing": [f"{address}:{GOSSIP_PORT}"]}
        await self._call("join", peers, answers=True, timeout=_JOIN_TIMEOUT)

    async def expel(self, name: str) -> None:
        """Stop reconnecting to a dead member. Serf lists it as `left` for a day.

        It is not pruned: a peer that sees it alive by then would erase it, and never list it again.
        """
        await self._call("force-leave", {"Node": name}, timeout=_JOIN_TIMEOUT)

    async def change_keys(self, verb: Literal["install", "use", "remove"], key: str) -> None:
        """Serf has no way to change only its own keyring: it asks every member to do the same."""
        await self._call(f"{verb}-key", {"Key": key}, answers=True)

    async def changes(self) -> AsyncIterator[None]:
        """Yield once, and then whenever a member may have changed. No other call may follow."""
        await self._call("stream", {"Type": "*"})
        yield
        while await self._reader.read(1 << 20):
            yield
        raise HostError("Serf stopped")

    async def _call(
        self, command: str, body: Any = None, *, answers: bool = False, timeout: float = _TIMEOUT
    ) -> dict[str, Any]:
        parts = [{"Command": command, "Seq": 0}, *([] if body is None else [body])]
        self._writer.write(b"".join(map(msgpack.packb, parts)))
        async with asyncio.timeout(timeout):
            if error := (await self._receive()).get("Error"):
                raise HostError(f"Serf refused {command}: {error}")
            return await self._receive() if answers else {}

    async def _receive(self) -> dict[str, Any]:
        while True:
            with contextlib.suppress(msgpack.OutOfData):
                return msgspec.convert(self._messages.unpack(), dict[str, Any])
            if not (data := await self._reader.read(1 << 20)):
                raise HostError("Serf closed the connection")
            self._messages.feed(data)
