"""Whether a cluster's maintenance windows let work start now, and when that changes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodemesh.api.cluster import NodeCluster
from nodemesh.api.windows import MaintenanceWindow, WindowStatus
from nodemesh.cron import Timetable

# Windows may leave no gap at all, so the search for one must end somewhere.
_LOOK_AHEAD = timedelta(days=8)
_LOOK_AGAIN = timedelta(days=1)


@dataclass(frozen=True)
class Windows:
    """A cluster's windows at one moment. With no windows, work may always start."""

    obstacle: str | None = None  # Why no work may start now.
    status: WindowStatus | None = None
    recheck: datetime | None = None  # When to ask again, if the cluster is not edited first.

    @property
    def next_opens(self) -> datetime | None:
        return self.status.next_opens if self.status else None


def windows_of(cluster: NodeCluster, now: datetime) -> Windows:
    """Give it the object, and not the last spec that was accepted, which may have no windows."""
    if "maintenanceWindows" in cluster.unread:
        return Windows(f"the NodeCluster is invalid, so no window opens: {cluster.invalid}")
    if cluster.spec.maintenance_windows is None:
        return Windows()
    status = _status(cluster.spec.maintenance_windows, now)
    if status.open:
        return Windows(None, status, status.closes or now + _LOOK_AGAIN)
    obstacle = f"the next maintenance window opens at {status.next_opens:%Y-%m-%d %H:%M} UTC"
    return Windows(obstacle, status, status.next_opens)


def _status(windows: Sequence[MaintenanceWindow], now: datetime) -> WindowStatus:
    open_until, horizon = now, now + _LOOK_AHEAD
    for opens, closes in sorted(span for window in windows for span in _spans(window, now)):
        if opens > open_until:
            is_open = open_until > now
            return WindowStatus(
                open=is_open, closes=open_until if is_open else None, next_opens=opens
            )
        open_until = max(open_until, closes)
        if open_until > horizon:
            break
    return WindowStatus(open=True)


def _spans(window: MaintenanceWindow, now: datetime) -> Iterator[tuple[datetime, datetime]]:
    """From the last time that it opened, to the first beyond the time that is looked ahead."""
    hour, minute = window.start.split(":")
    timetable = Timetable(f"{minute} {hour} * * {','.join(window.days or '*')}", window.time_zone)
    opens = timetable.latest(now)
    yield opens, opens + window.duration
    while opens <= now + _LOOK_AHEAD:
        opens = timetable.after(opens)
        yield opens, opens + window.duration
