"""What an instance listens on, for the message of a failed health check."""

import contextlib
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from nodemesh.errors import some

_LISTENING, _UNCONNECTED = "0A", "07"
_MOST_LINES = 20_000

Socket = tuple[IPv4Address | IPv6Address, int]


def parse(line: str, state: str) -> Socket | None:
    """One line of a table such as /proc/net/tcp, if its socket has this state."""
    match line.split():
        case [_, local, _, found, *_] if found == state:
            address, _, port = local.partition(":")
            words = (int(address[i : i + 8], 16) for i in range(0, len(address), 8))
            return ip_address(b"".join(w.to_bytes(4, sys.byteorder) for w in words)), int(port, 16)
    return None


def _sockets(pid: int, protocol: str, state: str) -> list[Socket]:
    found: list[Socket] = []
    for table in (protocol, f"{protocol}6"):
        with contextlib.suppress(OSError), Path(f"/proc/{pid}/net/{table}").open() as file:
            # The listening sockets come first.
            lines = (line for line, _ in zip(file, range(_MOST_LINES), strict=False))
            found += filter(None, (parse(line, state) for line in lines))
    return found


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
    tcp, udp = _sockets(pid, "tcp", _LISTENING), _sockets(pid, "udp", _UNCONNECTED)
    return describe(tcp, udp, address, port)
