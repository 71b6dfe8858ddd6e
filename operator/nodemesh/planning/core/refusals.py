"""Exponential backoff for something that an agent or the API server keeps refusing."""

from datetime import datetime, timedelta

from nodemesh.errors import one_line
from nodemesh.protocol.codec import Value

_LONGEST_WAIT = timedelta(minutes=1)


class Refusal(Value):
    what: str
    cause: str
    since: datetime  # When this was first refused.
    retry_at: datetime


def refused(
    previous: Refusal | None,
    what: str,
    cause: str,
    now: datetime,
    shortest: timedelta = timedelta(seconds=1),
    expected_for: timedelta = timedelta(),
) -> Refusal:
    """The wait is as long as `what` has been refused so far, less the time `expected_for`."""
    since = previous.since if previous and previous.what == what else now
    wait = min(max(now - since - expected_for, shortest), _LONGEST_WAIT)
    return Refusal(what, one_line(cause, 500), since, now + wait)


def must_wait(refusal: Refusal | None, what: str, now: datetime) -> bool:
    return refusal is not None and refusal.what == what and now < refusal.retry_at
