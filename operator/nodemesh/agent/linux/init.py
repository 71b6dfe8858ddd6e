"""What the agent asks of, and tells, the host's init system."""

import contextlib
import os
import socket
from pathlib import Path

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line

AGENT_UNIT = "nodemesh-agent.service"
UNIT_FOLDER = Path("/etc/systemd/system")
STOP_SECONDS = 45
CONNECTED = "connected"


def is_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def is_agents_service() -> bool:
    return f"/{AGENT_UNIT}" in Path("/proc/self/cgroup").read_text()


async def systemctl(*arguments: str) -> str:
    printed = await programs.run("systemctl", *arguments, timeout=2 * STOP_SECONDS)
    return printed.decode(errors="replace")


async def agent_properties(*names: str) -> dict[str, str]:
    shown = await systemctl("show", f"--property={','.join(names)}", AGENT_UNIT)
    return dict(line.partition("=")[::2] for line in shown.splitlines())


def shutdown_is_scheduled() -> bool:
    return Path("/run/systemd/shutdown/scheduled").exists()


async def is_shutting_down() -> bool:
    """Whether systemd is stopping everything, for a reboot or to power off."""
    if is_systemd():
        with contextlib.suppress(HostError):
            state = await programs.run("systemctl", "show", "--property=SystemState", "--value")
            return state.strip() == b"stopping"
    return False


def report_status(text: str) -> None:
    """Say how the agent is, for `systemctl status` and for the installer."""
    _notify(f"STATUS={one_line(text)}")


def report_ready() -> None:
    _notify("READY=1")


def extend_stop(seconds: float) -> None:
    """Have systemd wait this long from now for the agent to end."""
    _notify(f"EXTEND_TIMEOUT_USEC={int(seconds * 10**6)}")


def _notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_UNIX, kind) as client, contextlib.suppress(OSError):
            # A leading @ stands for the abstract namespace.
            client.sendto(message.encode(), address.replace("@", "\0", 1))
