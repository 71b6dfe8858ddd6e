"""Keeping the services of Debian's serf and bird2 from starting, unconfigured and as root.

The installer of nodemesh 0.1 left them disabled, but Debian has no record of that and would enable
them at the package's next upgrade. A service that an administrator disabled has such a record.
"""

from pathlib import Path

from nodemesh.agent.linux import init, programs

_RECORDS = Path("/var/lib/systemd/deb-systemd-helper-enabled")
_UNITS = ("serf.service", "bird.service")


async def mask_idle() -> list[str]:
    """Return a line for each service that was masked."""
    if not (_RECORDS.is_dir() and init.is_systemd()):
        return []
    lines = []
    for unit in _UNITS:
        shown = await programs.run("systemctl", "show", "-pActiveState,UnitFileState", unit)
        is_idle = set(shown.split()) == {b"ActiveState=inactive", b"UnitFileState=disabled"}
        if is_idle and not (_RECORDS / f"{unit}.dsh-also").exists():
            await programs.run("systemctl", "mask", unit)
            lines.append(f"Masked {unit}, which the next upgrade of its package would have started")
    return lines
