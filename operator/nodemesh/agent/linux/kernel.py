"""The kernel's word that links, addresses, routes or nftables have changed.

It never says what the state is. It prompts a look, and spares one while nothing has happened.
"""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_NETFILTER = 12
# Each is a netlink family and its groups.
NETWORK = (socket.NETLINK_ROUTE, 0x1 | 0x10 | 0x40)  # Links, IPv4 addresses, IPv4 routes.
NFTABLES = (_NETFILTER, 1 << 6)

_NEW_GENERATION, _GET_GENERATION = 10 << 8 | 15, 10 << 8 | 16
_GENERATION_REQUEST = struct.pack("IHH12x", 20, _GET_GENERATION, 1)
# In case a kernel changes something without a word.
_LONGEST_MEMORY = 60


def _open(family: int, groups: int = 0) -> socket.socket:
    wire = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, family)
    wire.bind((0, groups))
    return wire


def _drain(listener: socket.socket) -> bool:
    """Return whether anything was announced."""
    heard = False
    while True:
        try:
            listener.recv(1)
        except BlockingIOError:
            return heard
        except OSError:  # Overrun, which says as much.
            return True
        heard = True


@contextlib.contextmanager
def watch(topic: tuple[int, int], repair_requested: asyncio.Event) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    with _open(*topic) as listener:
        loop.add_reader(listener, lambda: repair_requested.set() if _drain(listener) else None)
        try:
            yield
        finally:
            loop.remove_reader(listener)


class NetworkGeneration:
    """A number that rises with changes. The kernel announces one before its maker is answered."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._number = 0

    def __call__(self) -> int:
        self._listener = self._listener or _open(*NETWORK)
        self._number += _drain(self._listener)
        return self._number


def nftables_generation() -> int:
    """The kernel's own count of transactions. Where it has none, a number that is always new."""
    with contextlib.suppress(OSError, struct.error), _open(_NETFILTER) as wire:
        wire.send(_GENERATION_REQUEST)
        kind, generation = struct.unpack_from("4xH18xI", wire.recv(256))
        if kind == _NEW_GENERATION:
            return socket.ntohl(generation)
    return -time.monotonic_ns()


class CachedRead(Generic[T]):
    """Live state, which is read anew unless the kernel vouches that it is as it was."""

    def __init__(self, read: Callable[[], Awaitable[T]], generation: Callable[[], int]) -> None:
        self._read, self._generation = read, generation
        self._last: tuple[int, float, T] | None = None

    async def __call__(self) -> T:
        generation, now, last = self._generation(), time.monotonic(), self._last
        if last is None or last[0] != generation or now - last[1] > _LONGEST_MEMORY:
            last = self._last = (generation, now, await self._read())
        return last[2]
