"""Reading and writing a command's pipes and terminal without holding up the agent."""

import asyncio
import errno
import fcntl
import os
import socket
import struct
import termios
from collections.abc import AsyncIterator
from typing import Any

from nodemesh.protocol.exec import TerminalSize
from nodemesh.protocol.streams import MAX_PAYLOAD

# The most that a pipe can hold. More can only come from a child that the command left behind.
_MAX_LEFTOVER = 1024 * 1024


async def _readable_or(descriptor: int, other: asyncio.Future[Any]) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        ready.set()

    loop.add_reader(descriptor, ready.set)
    other.add_done_callback(wake)
    try:
        await ready.wait()
    finally:
        other.remove_done_callback(wake)
        loop.remove_reader(descriptor)


async def read_until(descriptor: int, exited: asyncio.Future[Any]) -> AsyncIterator[bytes]:
    """All that the command wrote. A child that keeps the descriptor open is not waited for."""
    os.set_blocking(descriptor, False)
    leftover = 0
    while leftover < _MAX_LEFTOVER:
        await _readable_or(descriptor, exited)
        try:
            data = os.read(descriptor, MAX_PAYLOAD)
        except OSError as error:
            # A terminal gives EIO while no process has it open.
            if error.errno == errno.EAGAIN and not exited.done():
                continue
            if error.errno not in (errno.EAGAIN, errno.EIO):
                raise
            return
        if not data:
            return
        leftover += len(data) if exited.done() else 0
        yield data


async def write(descriptor: int, data: bytes) -> None:
    """What the command no longer reads is dropped."""
    os.set_blocking(descriptor, False)
    loop = asyncio.get_running_loop()
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            loop.add_writer(descriptor, (ready := asyncio.Event()).set)
            try:
                await ready.wait()
            finally:
                loop.remove_writer(descriptor)
        except OSError:
            return


async def receive_terminal(listener: socket.socket, exited: asyncio.Future[Any]) -> int | None:
    """The master side of the terminal that crun made. None if crun ended without one."""
    listener.setblocking(False)
    await _readable_or(listener.fileno(), exited)
    try:
        connection, _ = listener.accept()
    except BlockingIOError:
        return None
    with connection:
        await _readable_or(connection.fileno(), exited)
        _, received, _, _ = socket.recv_fds(connection, 4096, 1)
    return received[0] if received else None


def resize(terminal: int, size: TerminalSize) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))
