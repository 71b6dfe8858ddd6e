"""What an instance listens on, for the message of a failed health check."""

import contextlib
import itertools
from ipaddress import IPv4Address, IPv6Address

from nodemesh.errors import some
from nodemesh.listeners import listening

_MOST_SOCKETS = 20_000

Socket = tuple[IPv4Address | IPv6Address, int]


def _sockets(pid: int, protocol: str) -> list[Socket]:
    with contextlib.suppress(OSError):  # The process may end at any moment.
        return list(itertools.islice(listening(protocol, pid), _MOST_SOCKETS))
    return []


def _text(socket: Socket) -> str:
    address, port = socket
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


def describe(tcp: list[Socket], udp: list[Socket], address: IPv4Address, port: int) -> str | None:
    """None if it listens where it is checked, so that the cause lies elsewhere."""
    if any(number == port and (a.is_unspecified or a == address) for a, number in tcp):
        return None
    if not tcp:
        by_udp = any(number == port for _, number in udp)
        return f"it listens on port {port} by UDP only" if by_udp else "it listens on no TCP port"
    said = f"it listens on {some(sorted(set(map(_text, tcp))), 4)} only"
    return f"{said}; have it listen on 0.0.0.0:{port}"


def of_instance(pid: int, address: IPv4Address, port: int) -> str | None:
    return describe(_sockets(pid, "tcp"), _sockets(pid, "udp"), address, port)
