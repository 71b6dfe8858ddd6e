"""Asks the host's own name servers, and passes over one that fails, as the host's resolver does."""

import asyncio
import contextlib
import re
import socket
import time
from ipaddress import ip_address
from pathlib import Path

import dns.asyncbackend
import dns.asyncquery
import dns.exception
import dns.flags
import dns.inet
import dns.message
import dns.rcode
from dns.message import Message

_CONFIGURATION = Path("/etc/resolv.conf")
_NAMESERVER = re.compile(r"^[ \t]*nameserver[ \t]+([^\s;#]+)", re.MULTILINE)
_ONLY_TCP = re.compile(r"^options\b.*\buse-vc\b", re.MULTILINE)
_DEFAULT_SERVER = "127.0.0.1"
_FAILURES = (dns.rcode.SERVFAIL, dns.rcode.REFUSED, dns.rcode.NOTIMP)
# Clients give up after five seconds, so the next server is asked while one is still silent.
# Any sooner, a public server would outrun a private one that has another answer for the name.
_HEAD_START = 2
# A slow server may know a private name that the next does not, so a denial waits this long for it.
_PATIENCE = 4
_TIMEOUT = 5


def servers_in(configuration: str) -> list[str]:
    servers = []
    for text in _NAMESERVER.findall(configuration):
        with contextlib.suppress(ValueError):
            servers.append(str(ip_address(text)))
    return list(dict.fromkeys(servers)) or [_DEFAULT_SERVER]


def _failed(response: Message) -> bool:
    """A server that does not recurse may answer with nothing but a referral."""
    informed = response.answer or response.flags & (dns.flags.AA | dns.flags.RA)
    return response.rcode() in _FAILURES or (response.rcode() == dns.rcode.NOERROR and not informed)


async def _by_udp(query: Message, server: str, port: int) -> Message:
    """The socket is connected, so that a closed port is noticed at once."""
    family = dns.inet.af_for_address(server)
    backend = dns.asyncbackend.get_default_backend()
    where = (family, socket.SOCK_DGRAM, 0, None, (server, port))
    async with await backend.make_socket(*where) as udp:  # type: ignore[no-untyped-call]
        return await dns.asyncquery.udp(
            query, server, _TIMEOUT, port, ignore_trailing=True, raise_on_truncation=True, sock=udp
        )


async def _ask(query: Message, server: str, port: int, *, only_tcp: bool) -> Message | None:
    with contextlib.suppress(dns.exception.DNSException, OSError, EOFError, ValueError):
        with contextlib.suppress(dns.message.Truncated):
            if not only_tcp:
                return await _by_udp(query, server, port)
        return await dns.asyncquery.tcp(query, server, _TIMEOUT, port)
    return None


async def forward(
    query: Message, own_address: str, path: Path = _CONFIGURATION, port: int = 53
) -> Message | None:
    """Return the best response, or None if no server gave any."""
    configuration = ""
    with contextlib.suppress(OSError):  # It is read each time, since DHCP and VPNs rewrite it.
        configuration = path.read_text(errors="replace")
    # The host's own file may name this server too.
    servers = [server for server in servers_in(configuration) if server != own_address]
    only_tcp = bool(_ONLY_TCP.search(configuration))
    asked: list[asyncio.Task[Message | None]] = []
    patience_ends = time.monotonic() + _PATIENCE
    try:
        while True:
            pending = [task for task in asked if not task.done()]
            responses = [found for task in asked if task.done() and (found := task.result())]
            answer = next((response for response in responses if not _failed(response)), None)
            patience = patience_ends - time.monotonic()
            if answer and (answer.answer or not pending or patience <= 0):
                return answer
            if servers and not answer:
                asking = _ask(query, servers.pop(0), port, only_tcp=only_tcp)
                asked.append(asyncio.create_task(asking))
                pending.append(asked[-1])
            if not pending:
                return responses[-1] if responses else None
            timeout = patience if answer else _HEAD_START
            await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in asked:
            task.cancel()
