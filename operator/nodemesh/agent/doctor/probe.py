"""Resolves a name and opens connections as a program would, on the host or inside an instance."""

import asyncio
import contextlib
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from pathlib import Path

from nodemesh import syscalls
from nodemesh.agent.features.certificates import AUTHORITY, CERTIFICATE, KEY, folder_of
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import records
from nodemesh.agent.workloads.isolation import names, namespaces
from nodemesh.errors import one_line
from nodemesh.protocol import codec
from nodemesh.protocol.diagnosis import MAX_RESOLVED, Attempt, ProbeQuery, ProbeResult, Way
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.services import service_user

_CONNECT_SECONDS, _RESOLVE_SECONDS = 2.5, 6
# The proxy answers this itself, but only once it has accepted the caller's certificate.
_HARMLESS_REQUEST = b"OPTIONS * HTTP/1.1\r\nHost: doctor\r\n\r\n"


def in_hosts_file(text: str, name: str) -> tuple[str, ...]:
    found = set()
    for line in text.lower().splitlines():
        address, *known_as = line.partition("#")[0].split() or [""]
        if name in known_as:
            with contextlib.suppress(ValueError):
                found.add(str(IPv4Address(address)))
    return tuple(sorted(found))


def _hosts_file(wanted: Assignment, key: str) -> str:
    record = records.read(records.INSTANCE + key)
    if record and record.engine == "podman":
        return names.hosts_text(key, wanted)
    return names.hosts_of_host()


async def _resolve_in_instance(wanted: Assignment, key: str, name: str) -> ProbeResult:
    if listed := in_hosts_file(_hosts_file(wanted, key), name):
        return ProbeResult(listed[:MAX_RESOLVED])
    inside = ("nsenter", f"--net={namespaces.network(key)}")
    lookup = (sys.executable, "-P", "-m", "nodemesh.agent.doctor.lookup", str(names.RESOLVER), name)
    return codec.decode(await programs.run(*inside, *lookup, timeout=_RESOLVE_SECONDS), ProbeResult)


async def _resolve_on_host(name: str) -> ProbeResult:
    try:
        async with asyncio.timeout(_RESOLVE_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(name, None, family=socket.AF_INET)
    except OSError as error:
        return ProbeResult(unresolved=error.strerror or "no name server gives an answer")
    return ProbeResult(tuple(sorted({str(entry[4][0]) for entry in found}))[:MAX_RESOLVED])


def _open_sockets(query: ProbeQuery) -> list[socket.socket]:
    """A socket stays in the network namespace in which it was opened."""
    if query.instance:
        with namespaces.network(query.instance).open("rb") as namespace:
            syscalls.enter_network(namespace.fileno())
    kind = socket.SOCK_STREAM if query.protocol == "tcp" else socket.SOCK_DGRAM
    return [socket.socket(type=kind | socket.SOCK_NONBLOCK) for _ in query.addresses]


def _way_to(wanted: Assignment, address: str) -> Way:
    """The source address that the host would choose tells its route. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as chooser:
        try:
            chooser.connect((address, 1))
        except OSError:
            return "none"
        source = chooser.getsockname()[0]
    if source == str(wanted.me.address):
        return "mesh"
    return "local" if source == address else "outside"


async def _shake_hands(client: socket.socket, identity: Path, server_name: str) -> None:
    tls = ssl.create_default_context(cafile=identity / AUTHORITY)
    tls.load_cert_chain(identity / CERTIFICATE, identity / KEY)
    reader, writer = await asyncio.open_connection(
        sock=client.dup(), ssl=tls, server_hostname=server_name
    )
    try:
        writer.write(_HARMLESS_REQUEST)
        if not await reader.read(1):
            raise ssl.SSLError(0, "the proxy hung up")
    finally:
        writer.transport.abort()


async def _attempt(
    folder: Path, wanted: Assignment, query: ProbeQuery, address: str, client: socket.socket
) -> Attempt:
    loop, way = asyncio.get_running_loop(), _way_to(wanted, address)
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await loop.sock_connect(client, (address, query.port))
            if query.protocol == "udp":
                client.send(b"")
                await loop.sock_recv(client, 1)
            elif query.identity and (server_name := query.server_names.get(address)):
                identity = folder_of(folder, service_user(query.identity))
                await _shake_hands(client, identity, server_name)
    except ConnectionRefusedError:
        return Attempt("refused", way)
    except TimeoutError:
        return Attempt("silent", way, source_port=client.getsockname()[1])
    except OSError as error:
        return Attempt("failed", way, one_line(str(error), 200))
    return Attempt("connected", way)


async def probe(folder: Path, wanted: Assignment, query: ProbeQuery) -> ProbeResult:
    key = query.instance
    if key and not (key in wanted.contained and namespaces.network(key).exists()):
        raise HostError(f"the instance {key} has no network on {wanted.node} yet")
    if name := query.name:
        return await (_resolve_in_instance(wanted, key, name) if key else _resolve_on_host(name))
    # The thread ends with this block, so nothing else ever runs in the instance's network.
    with ThreadPoolExecutor(1) as thread:
        clients = await asyncio.get_running_loop().run_in_executor(thread, _open_sockets, query)
    with contextlib.ExitStack() as cleanup:
        pairs = zip(query.addresses, [*map(cleanup.enter_context, clients)], strict=True)
        attempts = await asyncio.gather(*(_attempt(folder, wanted, query, *p) for p in pairs))
    return ProbeResult(attempts=dict(zip(query.addresses, attempts, strict=True)))
