"""A workload that runs to its end: a NodeJob, or a service's `beforeRollout`."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Count, Text, Word


class JobTerms(Value):
    timeout: float  # For each attempt, in seconds.
    retries: int = 0
    # The host makes one run for each of these IDs, in order, and never a second.
    requested: tuple[Word, ...] = ()
    schedule: str | None = None
    time_zone: str = "UTC"


class Run(Value):
    id: Word  # One of `requested`, or the time for which it was scheduled.
    phase: Literal["Running", "Succeeded", "Failed"]
    started: datetime
    finished: datetime | None = None
    attempts: Count = 1
    exit_status: int | None = None
    message: Text = ""  # Why it failed.
    output: Text = ""  # The end of what it printed.


class JobState(Value):
    runs: Annotated[tuple[Run, ...], Meta(max_length=32)] = ()  # The newest comes last.
    obstacle: Text = ""  # Why a run that is due cannot start.
