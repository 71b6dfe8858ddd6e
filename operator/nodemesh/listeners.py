"""Whether a port is free, and which program holds it if it is not."""

import contextlib
import errno
import itertools
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Literal

from nodemesh import procfs
from nodemesh.errors import one_line

_LISTENING, _UNCONNECTED = "0A", "07"
_SOCKET_UNIT = "a socket unit that `systemctl list-sockets` names"


@dataclass(frozen=True)
class Port:
    protocol: Literal["tcp", "udp"]
    number: int
    address: IPv4Address | None = None  # None means every IPv4 and IPv6 address.

    def taken(self) -> bool:
        """Bind the port briefly as a server would, since only the kernel knows what conflicts."""
        dual_stack = self.address is None and socket.has_dualstack_ipv6()
        kind = socket.SOCK_STREAM if self.protocol == "tcp" else socket.SOCK_DGRAM
        with socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, self.protocol == "tcp")
            if dual_stack:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            try:
                probe.bind((str(self.address or ""), self.number))
            except OSError as error:
                return error.errno == errno.EADDRINUSE
        return False

    def held_by(self) -> str:
        """Name the port's owner. This reads every process's open files, so it may take a while."""
        for _, inode, address in sorted(self._sockets(), key=lambda found: found[0]):
            if process := _owner(inode):
                where = f"{self.protocol.upper()} on {address}"
                return f"port {self.number} is held by {process}, for {where}"
        return (
            f"port {self.number} is held for {self.protocol.upper()} by the kernel, "
            "or by a program in another container"
        )

    def _sockets(self) -> Iterator[tuple[bool, str, IPv4Address | IPv6Address]]:
        """Yield each conflicting socket as (is not listening, inode, address)."""
        everywhere = self.address is None or self.address.is_unspecified
        for table in (self.protocol, f"{self.protocol}6"):
            with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as rows:
                for row in map(str.split, rows):
                    digits, _, number = row[1].partition(":")
                    if number != f"{self.number:04X}" or row[9] == "0":
                        continue
                    address = _address(digits)
                    if address.is_unspecified or everywhere or address == self.address:
                        yield row[3] != _LISTENING, row[9], address


def listening(
    protocol: str, pid: int | str = "self"
) -> Iterator[tuple[IPv4Address | IPv6Address, int]]:
    """The address and port of each server's socket in a process's network. It binds nothing."""
    for table in (protocol, f"{protocol}6"):
        with contextlib.suppress(FileNotFoundError), Path(f"/proc/{pid}/net", table).open() as rows:
            for row in map(str.split, itertools.islice(rows, 1, None)):
                if row[3] == (_LISTENING if protocol == "tcp" else _UNCONNECTED):
                    digits, _, number = row[1].partition(":")
                    yield _address(digits), int(number, 16)
                elif protocol == "tcp":
                    break  # The kernel lists the listeners first.


def why_not_listening(error: OSError, port: int) -> str:
    """Explain a TCP server's failure to bind."""
    return Port("tcp", port).held_by() if error.errno == errno.EADDRINUSE else str(error.strerror)


def _address(digits: str) -> IPv4Address | IPv6Address:
    """The kernel prints each group of four bytes as a number in the machine's byte order."""
    groups = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
    address = ip_address(b"".join(struct.pack("=I", group) for group in groups))
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def _owner(inode: str) -> str | None:
    """Find the socket's process. PID 1 is tried last: systemd also holds activated sockets."""
    for pid in sorted(procfs.pids(), key=lambda pid: (pid == 1, pid)):
        with contextlib.suppress(OSError):
            if f"socket:[{inode}]" in _open_files(pid):
                name = one_line(Path(f"/proc/{pid}/comm").read_text(errors="replace"))
                return _SOCKET_UNIT if name == "systemd" else f"{name} (process {pid})"
    return None


def _open_files(pid: int) -> Iterator[str]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield str(descriptor.readlink())
