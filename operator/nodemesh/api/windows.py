"""Maintenance windows: when a cluster's hosts may be updated."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import Model
from nodemesh.api.rules import Rule
from nodemesh.api.values import Duration, TimeOfDay, TimeZone


class Day(StrEnum):
    MONDAY = "Mon"
    TUESDAY = "Tue"
    WEDNESDAY = "Wed"
    THURSDAY = "Thu"
    FRIDAY = "Fri"
    SATURDAY = "Sat"
    SUNDAY = "Sun"


_AT_MOST_A_WEEK = Rule(
    "duration(self) <= duration('168h')",
    lambda duration: duration <= timedelta(weeks=1),
    "must be at most 168h, which is a week",
)
# The API server looks the name up in its own data, and this fails if it is not there. It also
# takes a few names that `TimeZone` refuses, such as Local.
_KNOWN_ZONE = Rule(
    "timestamp('2026-01-01T00:00:00Z').getHours(self) >= 0",
    lambda _: True,
    "must be a time zone such as Europe/Paris",
)


class MaintenanceWindow(Model):
    """A time that returns every week."""

    days: Annotated[tuple[Day, ...], Field(min_length=1, max_length=7)] | None = None
    """The days on which it opens, from Mon to Sun. By default, every day."""
    start: TimeOfDay
    """When it opens, as in "22:00". If the clocks skip that time, it opens when they jump; if they
    repeat it, the first time."""
    duration: Annotated[Duration, _AT_MOST_A_WEEK]
    """How long it stays open, whatever the clocks do meanwhile. It may run past midnight."""
    time_zone: Annotated[TimeZone, _KNOWN_ZONE] = "UTC"
    """The time zone of `days` and `start`, as in Europe/Paris."""


MaintenanceWindows = Annotated[tuple[MaintenanceWindow, ...], Field(min_length=1, max_length=32)]


class WindowStatus(Model):
    """The maintenance windows. Those that overlap or touch count as one."""

    open: bool
    """Whether one is open now."""
    closes: datetime | None = None
    """When the open one closes, if that is within a week."""
    next_opens: datetime | None = None
    """When the next one opens."""
