"""The quorum's engine, etcd: its command line, and the questions and orders that it takes."""

import contextlib
import logging
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from nodemesh.agent.features.certificates import AUTHORITY, CERTIFICATE, KEY, folder_of
from nodemesh.agent.features.quorum.etcd_programs import version_in
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import quorum
from nodemesh.protocol.documents import STATE_KEY, compress_if_large
from nodemesh.protocol.quorum import CLIENT_PORT, PEER_PORT, Change, Lineage, Peer

log = logging.getLogger(__name__)

T = TypeVar("T")

_ASK_TIMEOUT = 1.5
_OURS = "/nodemesh/"
_AFTER_OURS = "/nodemesh0"


def peer_url(address: IPv4Address) -> str:
    return f"https://{address}:{PEER_PORT}"


def _identity(name: str, members: dict[str, IPv4Address], lineage: Lineage) -> list[str]:
    return [
        f"--name={name}",
        f"--initial-advertise-peer-urls={peer_url(members[name])}",
        f"--initial-cluster={','.join(f'{n}={peer_url(a)}' for n, a in sorted(members.items()))}",
        f"--initial-cluster-token={lineage.mesh_id}-{lineage.epoch}",
    ]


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


def _address(urls: list[str]) -> IPv4Address | None:
    try:
        return IPv4Address(URL(urls[0]).host)
    except (ValueError, IndexError):
        return None


@dataclass(frozen=True)
class Etcd:
    state: Path  # The agent's folder, which holds the certificates.
    address: IPv4Address

    def _files(self, certificate: str) -> tuple[Path, Path, Path]:
        folder = folder_of(self.state, certificate)
        return folder / AUTHORITY, folder / CERTIFICATE, folder / KEY

    def command(
        self,
        program: str,
        name: str,
        data: Path,
        settings: quorum.Quorum,
        joins: dict[str, IPv4Address],
        *,
        new: bool,
    ) -> list[str]:
        client_url = f"https://{self.address}:{CLIENT_PORT}"
        command = [
            program,
            *_identity(name, joins | {name: self.address}, settings.lineage),
            f"--initial-cluster-state={'new' if new else 'existing'}",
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
            flags = zip(("trusted-ca", "cert", "key"), self._files(certificate), strict=True)
            command += [
                f"--{side}client-cert-auth",
                *(f"--{side}{flag}-file={path}" for flag, path in flags),
            ]
        return command

    async def restore(self, snapshot: Path, name: str, data: Path, lineage: Lineage) -> None:
        tool = "etcdutl" if programs.installed("etcdutl") else "etcdctl"  # It moved in 3.5.
        identity = _identity(name, {name: self.address}, lineage)
        await programs.run(
            tool, "snapshot", "restore", str(snapshot), f"--data-dir={data}", *identity, timeout=100
        )

    async def control(self, *arguments: str, stdin: bytes = b"", timeout: float = 8) -> bytes:
        flags = zip(("cacert", "cert", "key"), self._files(quorum.ROOT_CERTIFICATE), strict=True)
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
        """Without authorization, any client could change the membership."""
        users = (quorum.ROOT, quorum.CLIENT)
        grant = ("role", "grant-permission", quorum.CLIENT)
        for arguments in (
            *(("role", "add", name) for name in users),
            *(("user", "add", name, "--no-password") for name in users),
            *(("user", "grant-role", name, name) for name in users),
            (*grant, "readwrite", "\x01", _OURS),
            (*grant, "read", "", "--from-key"),
            (*grant, "readwrite", _AFTER_OURS, "--from-key"),
            ("auth", "enable"),
        ):
            try:
                await self.control(*arguments)
            except HostError as error:
                if "already exists" not in str(error):
                    raise

    async def publish(self, state: str) -> None:
        """Its read is linearizable, which also proves that this member is up to date."""
        suffix, data = compress_if_large(state)
        if await self.control("get", STATE_KEY + suffix, "--print-value-only") != data + b"\n":
            try:
                await self.control("put", STATE_KEY + suffix, stdin=data)
                await self.control("del", STATE_KEY if suffix else f"{STATE_KEY}.gz")
            except HostError as error:
                # A store that is full must still be able to heal.
                if "space exceeded" not in str(error):
                    raise
                log.warning("cannot publish the cluster's state: %s", error)

    def certificate_times(self) -> list[int]:
        """They change with a renewal."""
        files = (*self._files(quorum.ROOT_CERTIFICATE), *self._files(quorum.PEER_CERTIFICATE))
        with contextlib.suppress(OSError):
            return [file.stat().st_mtime_ns for file in files]
        return []

    def context(self, certificate: str) -> ssl.SSLContext:
        authority, *own = self._files(certificate)
        context = ssl.create_default_context(cafile=authority)
        context.load_cert_chain(own[0], own[1])
        return context


class Observer:
    """Asks members over connections that stay open, since it does so every few seconds."""

    def __init__(self, etcd: Etcd, http: aiohttp.ClientSession) -> None:
        self._address, self._http = etcd.address, http
        self._as_client = etcd.context(quorum.ROOT_CERTIFICATE)
        self._as_peer = etcd.context(quorum.PEER_CERTIFICATE)

    async def raft(self, address: IPv4Address) -> Raft:
        url = f"https://{address}:{CLIENT_PORT}/debug/vars"
        return (await self._get(url, self._as_client, _Variables)).raft

    async def members(self) -> list[Peer]:
        answer = await self._get(f"{peer_url(self._address)}/members", self._as_peer, list[_Listed])
        listed = sorted(answer, key=lambda member: member.id)
        return [Peer(f"{m.id:x}", _address(m.urls), m.learner, bool(m.name)) for m in listed]

    async def server_version(self) -> str | None:
        return version_in((await self._versions(self._address)).etcdserver)

    async def cluster_version(self, members: Iterable[IPv4Address]) -> str | None:
        """The oldest series that may join, as the first member to know it tells."""
        for address in members:
            with contextlib.suppress(HostError):
                if found := version_in((await self._versions(address)).etcdcluster):
                    return found
        return None

    async def _versions(self, address: IPv4Address) -> _Versions:
        return await self._get(f"{peer_url(address)}/version", self._as_peer, _Versions)

    async def _get(self, url: str, tls: ssl.SSLContext, shape: type[T]) -> T:
        try:
            timeout = aiohttp.ClientTimeout(_ASK_TIMEOUT)
            async with self._http.get(
                url, ssl=tls, timeout=timeout, raise_for_status=True
            ) as answer:
                return msgspec.json.decode(await answer.read(), type=shape)
        except msgspec.ValidationError as error:
            raise HostError(str(error)) from None
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise HostError(f"etcd does not answer ({type(error).__name__})") from None
