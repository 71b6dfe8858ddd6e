"""The user's side of a remote command: standard input and output, and the terminal's mode."""

import contextlib
import os
import select
import signal
import termios
import tty
from collections.abc import Iterator

from nodemesh.protocol.exec import TerminalSize
from nodemesh.protocol.streams import MAX_PAYLOAD

STDIN, STDOUT, STDERR = 0, 1, 2
_FATAL_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def size() -> TerminalSize:
    for descriptor in (STDOUT, STDIN, STDERR):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if columns and rows:
                return TerminalSize(rows, columns)
    return TerminalSize(24, 80)


def read_input() -> bytes:
    """Whoever shares the descriptor may have made it non-blocking."""
    while True:
        try:
            return os.read(STDIN, MAX_PAYLOAD)
        except BlockingIOError:
            select.select([STDIN], [], [])


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


@contextlib.contextmanager
def attached(*, raw: bool) -> Iterator[None]:
    """Have a signal end this process at once, even during a write, with the terminal restored.

    The kernel then closes the connection, and the host ends the command.
    """
    mode = termios.tcgetattr(STDIN) if raw else None

    def restore() -> None:
        if mode:
            with contextlib.suppress(termios.error):  # The terminal is gone.
                termios.tcsetattr(STDIN, termios.TCSANOW, mode)

    def die(number: int, _: object) -> None:
        restore()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    heeded = [n for n in _FATAL_SIGNALS if signal.getsignal(n) is not signal.SIG_IGN]  # For nohup.
    handlers = {number: signal.signal(number, die) for number in heeded}
    try:
        if raw:
            tty.setraw(STDIN, termios.TCSANOW)
        yield
    finally:
        restore()
        for number, handler in handlers.items():
            signal.signal(number, handler)
