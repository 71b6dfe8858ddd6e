"""Pings of exact sizes, which may not be fragmented."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable, Iterator
from ipaddress import IPv4Address

_ECHO_REPLY, _ECHO_REQUEST = 0, 8
_IP_HEADER = 20
_IP_MTU_DISCOVER, _IGNORE_ROUTE_MTU = 10, 3
_SOL_RAW, _ICMP_FILTER = 255, 1

Send = Callable[[IPv4Address, int], None]


def _request(token: bytes, size: int) -> bytes:
    # The padding is zeros, which add nothing to the checksum.
    total = sum(struct.unpack("!6H", bytes([_ECHO_REQUEST, 0, 0, 0]) + token))
    checksum = ~(total % 0xFFFF or 0xFFFF) & 0xFFFF
    return (struct.pack("!BBH", _ECHO_REQUEST, 0, checksum) + token).ljust(size - _IP_HEADER, b"\0")


@contextlib.contextmanager
def pinging(on_reply: Callable[[IPv4Address, int], None]) -> Iterator[Send]:
    token, loop = os.urandom(8), asyncio.get_running_loop()
    with socket.socket(
        socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_ICMP
    ) as icmp:
        icmp.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IGNORE_ROUTE_MTU)
        icmp.setsockopt(_SOL_RAW, _ICMP_FILTER, struct.pack("I", 0xFFFFFFFF ^ (1 << _ECHO_REPLY)))

        def receive() -> None:
            with contextlib.suppress(OSError):
                while packet := icmp.recv(65535):
                    if packet[_IP_HEADER + 4 : _IP_HEADER + 12] == token:
                        on_reply(IPv4Address(packet[12:16]), len(packet))

        def send(address: IPv4Address, size: int) -> None:
            with contextlib.suppress(OSError):  # It then counts as unanswered.
                icmp.sendto(_request(token, size), (str(address), 0))

        loop.add_reader(icmp, receive)
        try:
            yield send
        finally:
            loop.remove_reader(icmp)
