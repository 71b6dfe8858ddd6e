"""Reads /proc, so that a program recognises its child processes after its own restart."""

import os
import time
from pathlib import Path


def identity(pid: int) -> str | None:
    """The boot ID and start time, which differ when a PID is reused. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None if state in "ZX" else f"{boot}/{fields[18]}"


def age(pid: int) -> float:
    """The seconds for which a process has run, or 0 if it has ended."""
    if (found := identity(pid)) is None:
        return 0
    started = int(found.rpartition("/")[2]) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started
