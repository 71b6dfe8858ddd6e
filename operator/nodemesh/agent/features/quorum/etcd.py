"""etcd's command line, its administration with etcdctl, and its status over HTTP."""

import contextlib
import logging
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address
from itertools import dropwhile
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from nodemesh.agent.features.certificates import AUTHORITY, CERTIFICATE, KEY, folder_of
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import quorum
from nodemesh.protocol.documents import STATE_KEY, compress_if_large
from nodemesh.protocol.quorum import CLIENT_PORT, PEER_PORT, Change, Lineage, Peer

log = logging.getLogger(__name__)

T = TypeVar("T")

CLOSE_ENOUGH = 100  # Entries by which a member may trail, and still count as caught up.
_ASK_TIMEOUT = 1.5
_OURS = "/nodemesh/"
_AFTER_OURS = "/nodemesh0"  # The first key that sorts after all of ours.


class NoAnswerError(HostError):
    """A member could not be reached, or did not answer in time."""


def peer_url(address: IPv4Address) -> str:
    return f"https://{address}:{PEER_PORT}"


def running_flags(pid: int) -> list[str]:
    """A process's own `Etcd.flags`. A loader's arguments may come before them."""
    words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
    own = dropwhile(lambda word: not word.startswith("--name="), words)
    return [word for word in own if word and not word.startswith("--initial-")]


class _Progress(msgspec.Struct):
    match: int


class Raft(msgspec.Struct):
    id: str
    term: int
    commit: int
    lead: str
    progress: dict[str, _Progress] = {}


class _Variables(msgspec.Struct):
    raft: Raft = msgspec.field(name="raft.status")


class _Versions(msgspec.Struct):
    etcdserver: str
    etcdcluster: str


class _Listed(msgspec.Struct):
    id: int
    urls: list[str] = msgspec.field(name="peerURLs")
    name: str = ""
    learner: bool = msgspec.field(name="isLearner", default=False)


def _version_in(text: str) -> str | None:
    found = re.search(r"\b\d{1,4}\.\d{1,4}\.\d{1,4}\b", text)
    return found[0] if found else None


def _address(urls: list[str]) -> IPv4Address | None:
    try:
        return IPv4Address(URL(urls[0]).host)
    except (ValueError, IndexError):
        return None


@lru_cache(maxsize=4)
def _tls_context(files: tuple[Path, Path, Path], _modified: tuple[int, ...]) -> ssl.SSLContext:
    """A renewal changes the files' times. That makes a new context, and so new connections."""
    authority, certificate, key = files
    context = ssl.create_default_context(cafile=authority)
    context.load_cert_chain(certificate, key)
    return context


@dataclass(frozen=True)
class Etcd:
    state: Path  # The agent's folder, which holds the certificates.
    address: IPv4Address

    def files(self, certificate: str) -> tuple[Path, Path, Path]:
        folder = folder_of(self.state, certificate)
        return folder / AUTHORITY, folder / CERTIFICATE, folder / KEY

    def initial_flags(
        self, name: str, joins: dict[str, IPv4Address], lineage: Lineage
    ) -> list[str]:
        """etcd ignores these once it has data."""
        members = sorted((joins | {name: self.address}).items())
        return [
            f"--initial-advertise-peer-urls={peer_url(self.address)}",
            f"--initial-cluster={','.join(f'{n}={peer_url(address)}' for n, address in members)}",
            f"--initial-cluster-token={lineage.mesh_id}-{lineage.epoch}",
        ]

    def flags(self, name: str, data: Path, settings: quorum.Quorum) -> list[str]:
        """Those that count at every start. A member is restarted when they change."""
        client_url = f"https://{self.address}:{CLIENT_PORT}"
        command = [
            f"--name={name}",
            f"--data-dir={data}",
            f"--listen-peer-urls={peer_url(self.address)}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--auto-compaction-retention={settings.retention}s",
            "--auto-compaction-mode=periodic",
            "--pre-vote=true",
            "--snapshot-count=5000",
            # It would pass requests on under the server's own certificate.
            "--enable-grpc-gateway=false",
            "--logger=zap",
            "--log-level=warn",
        ]
        for side, certificate in (
            ("", quorum.SERVER_CERTIFICATE),
            ("peer-", quorum.PEER_CERTIFICATE),
        ):
            flags = zip(("trusted-ca", "cert", "key"), self.files(certificate), strict=True)
            command += [
                f"--{side}client-cert-auth",
                *(f"--{side}{flag}-file={path}" for flag, path in flags),
            ]
        return command

    async def restore(self, snapshot: Path, name: str, data: Path, lineage: Lineage) -> None:
        tool = "etcdutl" if programs.installed("etcdutl") else "etcdctl"  # It moved in 3.5.
        identity = [f"--name={name}", *self.initial_flags(name, {}, lineage)]
        await programs.run(
            tool, "snapshot", "restore", str(snapshot), f"--data-dir={data}", *identity, timeout=100
        )

    async def control(self, *arguments: str, stdin: bytes = b"", timeout: float = 8) -> bytes:
        flags = zip(("cacert", "cert", "key"), self.files(quorum.ROOT_CERTIFICATE), strict=True)
        try:
            return await programs.run(
                "etcdctl",
                f"--endpoints=https://{self.address}:{CLIENT_PORT}",
                f"--command-timeout={timeout - 1:g}s",
                *(f"--{flag}={path}" for flag, path in flags),
                *arguments,
                stdin=stdin,
                timeout=timeout,
            )
        except HostError as error:
            # Its client logs each retry before it says what went wrong.
            raise HostError(str(error).rpartition("Error: ")[2]) from None

    async def change(self, change: Change) -> None:
        if change.verb == "add" and change.address:
            await self.control(
                "member", "add", "new", "--learner", f"--peer-urls={peer_url(change.address)}"
            )
        elif change.verb == "transfer":
            await self.control("move-leader", str(change.id))
        else:
            await self.control("member", change.verb, str(change.id))

    async def secure(self) -> None:
        """Turn authorization on. Without it, any client could change the membership."""
        for kind, options in (("role", ()), ("user", ("--no-password",))):
            existing = (await self.control(kind, "list")).decode().split()
            for name in {quorum.ROOT, quorum.CLIENT}.difference(existing):
                await self.control(kind, "add", name, *options)
        for name in (quorum.ROOT, quorum.CLIENT):
            await self.control("user", "grant-role", name, name)
        grant = ("role", "grant-permission", quorum.CLIENT)
        await self.control(*grant, "readwrite", "\x01", _OURS)
        await self.control(*grant, "read", "", "--from-key")
        await self.control(*grant, "readwrite", _AFTER_OURS, "--from-key")
        await self.control("auth", "enable")

    async def publish(self, state: str) -> None:
        """Store the cluster's state. The linearizable read also proves this member up to date."""
        suffix, data = compress_if_large(state)
        if await self.control("get", STATE_KEY + suffix, "--print-value-only") != data + b"\n":
            try:
                await self.control("put", STATE_KEY + suffix, stdin=data)
                await self.control("del", STATE_KEY if suffix else f"{STATE_KEY}.gz")
            except HostError as error:
                # A full store takes no writes, but its membership must still be able to change.
                if b"alarm:NOSPACE" not in await self.control("alarm", "list"):
                    raise
                log.warning("cannot publish the cluster's state: %s", error)


@dataclass(frozen=True)
class StatusClient:
    """Asks members over connections that stay open, since it does so every few seconds."""

    etcd: Etcd
    http: aiohttp.ClientSession

    async def raft(self, address: IPv4Address) -> Raft:
        url = f"https://{address}:{CLIENT_PORT}/debug/vars"
        return (await self._get(url, quorum.ROOT_CERTIFICATE, _Variables)).raft

    async def members(self) -> list[Peer]:
        url = f"{peer_url(self.etcd.address)}/members"
        answer = await self._get(url, quorum.PEER_CERTIFICATE, list[_Listed])
        listed = sorted(answer, key=lambda member: member.id)
        return [Peer(f"{m.id:x}", _address(m.urls), m.learner, bool(m.name)) for m in listed]

    async def check_others(self) -> None:
        """The operator's view may be seconds old, so ask every other member now."""
        mine = await self.raft(self.etcd.address)
        others = [peer for peer in await self.members() if peer.id != mine.id]
        if others and mine.lead in (mine.id, "0"):
            raise HostError("the leader has changed since the restart was planned")
        for peer in others:
            theirs = await self.raft(peer.address) if peer.address else None
            follows = theirs and (theirs.id, theirs.lead) == (peer.id, mine.lead)
            if not (theirs and follows and theirs.commit >= mine.commit - CLOSE_ENOUGH):
                raise HostError(f"the member at {peer.address} has yet to catch up")

    async def server_version(self) -> str | None:
        return _version_in((await self._versions(self.etcd.address)).etcdserver)

    async def cluster_version(self, members: Iterable[IPv4Address]) -> str | None:
        """The oldest series that may join, as the first member to know it tells."""
        for address in members:
            with contextlib.suppress(HostError):
                if found := _version_in((await self._versions(address)).etcdcluster):
                    return found
        return None

    async def _versions(self, address: IPv4Address) -> _Versions:
        return await self._get(f"{peer_url(address)}/version", quorum.PEER_CERTIFICATE, _Versions)

    async def _get(self, url: str, certificate: str, shape: type[T]) -> T:
        if self.http.closed:
            raise HostError("this node is no longer a member of the quorum")
        files, timeout = self.etcd.files(certificate), aiohttp.ClientTimeout(_ASK_TIMEOUT)
        tls = _tls_context(files, tuple(file.stat().st_mtime_ns for file in files))
        try:
            async with self.http.get(
                url, ssl=tls, timeout=timeout, raise_for_status=True
            ) as answer:
                return msgspec.json.decode(await answer.read(), type=shape)
        except msgspec.ValidationError as error:
            raise HostError(str(error)) from None
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise NoAnswerError(f"etcd does not answer ({type(error).__name__})") from None
