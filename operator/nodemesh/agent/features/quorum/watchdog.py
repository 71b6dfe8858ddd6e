"""Telling an etcd that hangs from one that is busy.

Silence alone proves nothing: etcd does not answer while it replays its log, restores a snapshot or
waits for its first leader. But all of that, like defragmenting, runs on the processor or waits for
the disk, and even an idle etcd wakes for Raft's timers ten times a second.
"""

import time

from nodemesh import procfs

HUNG_AFTER = 45  # Seconds.


class Watchdog:
    def __init__(self, patience: float = HUNG_AFTER) -> None:
        self._patience = patience
        self._seen: tuple[int | None, int | None] = (None, None)
        self._since = 0.0

    def is_hung(self, pid: int | None) -> bool:
        """Whether every call for `patience` seconds has found that this process did nothing."""
        activity = procfs.activity(pid) if pid else None
        if activity is None or (pid, activity) != self._seen:
            self._seen, self._since = (pid, activity), time.monotonic()
        return time.monotonic() - self._since > self._patience
