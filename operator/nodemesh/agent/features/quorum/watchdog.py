"""Telling an etcd that hangs from one that is busy.

Silence alone proves nothing: etcd does not answer while it replays its log, restores a snapshot or
waits for its first leader. But all of that, like defragmenting, takes processor time or waits for
the disk, and even an idle etcd uses the processor for Raft's timers ten times a second.
"""

import contextlib
import os
import time
from pathlib import Path

HUNG_AFTER = 45  # Seconds.


def _fields(task: Path) -> list[str]:
    return (task / "stat").read_text().rpartition(")")[2].split()


def _ticks_if_asleep(group: int) -> int | None:
    """The processor time that a process group has used, or None if one of its threads is busy.

    It takes the whole group, because the program may be a script that waits for the real etcd.
    """
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has just ended.
            if os.getpgid(int(process.name)) != group:
                continue
            # R can run, and D waits for the disk.
            if any(_fields(thread)[0] in "RD" for thread in process.glob("task/*")):
                return None
            ticks += sum(map(int, _fields(process)[11:13]))  # In user and in kernel mode.
    return ticks


class Watchdog:
    def __init__(self, patience: float = HUNG_AFTER) -> None:
        self._patience = patience
        self._seen: tuple[int | None, int | None] = (None, None)
        self._since = 0.0

    def is_hung(self, pid: int | None) -> bool:
        """Whether every call for `patience` seconds has found that this process did nothing."""
        ticks = _ticks_if_asleep(pid) if pid else None
        if ticks is None or (pid, ticks) != self._seen:
            self._seen, self._since = (pid, ticks), time.monotonic()
        return time.monotonic() - self._since > self._patience
