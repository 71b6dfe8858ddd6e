"""The systemd service that runs the guard. It exists only during an upgrade."""

from pathlib import Path

from nodemesh.agent.linux import init
from nodemesh.files import sync_path, write_atomically

NAME = "nodemesh-upgrade.service"
_FILE = init.UNIT_FOLDER / NAME
_LINK = init.UNIT_FOLDER / "multi-user.target.wants" / NAME

_TEMPLATE = f"""\
# Written by the nodemesh agent, and removed when its upgrade has ended.
[Unit]
Description=nodemesh agent's upgrade
# After a power cut, the old release is back before any agent starts.
Before={init.AGENT_UNIT}
StartLimitIntervalSec=0

[Service]
Type=notify
ExecStart={{release}}/bin/python -I -m nodemesh.agent.upgrade.guard
SyslogIdentifier=nodemesh-upgrade
Restart=on-failure
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


async def install(release: Path) -> None:
    """From now on, every boot runs this release's guard."""
    write_atomically(_FILE, _TEMPLATE.format(release=release).encode(), 0o644)
    await init.systemctl("enable", NAME)
    sync_path(_LINK.parent)


async def start() -> None:
    await init.systemctl("start", "--no-block", NAME)


async def is_running() -> bool:
    return _FILE.exists() and (await init.systemctl("show", "--value", "-pMainPID", NAME)) != "0\n"


async def stop() -> None:
    if _FILE.exists():
        await init.systemctl("stop", NAME)


async def remove() -> None:
    if _FILE.exists():
        _LINK.unlink(missing_ok=True)
        _FILE.unlink()
        await init.systemctl("daemon-reload")
