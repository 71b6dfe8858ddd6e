"""Telling systemd how the agent is, for `systemctl status` and for the installer."""

import contextlib
import os
import socket

from nodemesh.errors import one_line

CONNECTED = "connected"


def report(text: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_UNIX, kind) as client, contextlib.suppress(OSError):
            # A leading @ stands for the abstract namespace.
            client.sendto(f"STATUS={one_line(text)}".encode(), address.replace("@", "\0", 1))
