"""What the agent asks of the host's init system."""

import contextlib
from pathlib import Path

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError

AGENT_UNIT = "nodemesh-agent.service"


def is_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def shutdown_is_scheduled() -> bool:
    return Path("/run/systemd/shutdown/scheduled").exists()


async def is_shutting_down() -> bool:
    """Whether systemd is stopping everything, for a reboot or to power off."""
    if is_systemd():
        with contextlib.suppress(HostError):
            state = await programs.run("systemctl", "show", "--property=SystemState", "--value")
            return state.strip() == b"stopping"
    return False
