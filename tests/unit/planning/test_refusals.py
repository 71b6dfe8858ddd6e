"""The waits after refusals."""

from datetime import UTC, datetime, timedelta

from nodemesh.planning.core.refusals import must_wait, refused

START = datetime(2026, 1, 1, tzinfo=UTC)


def waits(count, *timing):
    refusal, now = None, START
    for _ in range(count):
        refusal = refused(refusal, "step", "no", now, *timing)
        yield (refusal.retry_at - now).total_seconds()
        now = refusal.retry_at


def test_the_waits_double_up_to_a_minute():
    assert list(waits(10)) == [1, 1, 2, 4, 8, 16, 32, 60, 60, 60]


def test_expected_refusals_are_retried_quickly_at_first():
    assert list(waits(9, timedelta(seconds=1), timedelta(seconds=5))) == [1] * 7 + [2, 4]


def test_something_else_does_not_wait_and_starts_afresh():
    later = START + timedelta(hours=1)
    old = refused(refused(None, "one", "no", START), "one", "no", later)
    assert (must_wait(old, "one", later), must_wait(old, "two", later)) == (True, False)
    assert refused(old, "two", "no", later).retry_at == later + timedelta(seconds=1)
