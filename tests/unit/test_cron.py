"""Schedules: what people type, and the days on which clocks change."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from nodemesh import cron
from nodemesh.cron import Timetable


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def times(schedule, zone, start, count):
    table, found = Timetable(schedule, zone), [utc(start)]
    for _ in range(count):
        found.append(table.after(found[-1]))
    return [f"{time:%d %H:%M}" for time in found[1:]]


@pytest.mark.parametrize("typed", ["@daily", " @Daily\n", "0\t0  * * *", "0 0 ? * *"])
def test_the_forms_that_people_type_mean_the_same(typed):
    assert cron.expression(typed) == "0 0 * * *"


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ("", "five fields"),
        ("0 3 * *", "five fields"),
        ("0 3 * * * *", "five fields"),
        ("@reboot", "five fields"),
        ("CRON_TZ=Europe/Paris 0 3 * * *", "put that in timeZone"),
        ("0 24 * * *", "bad hour"),
        ("0 0 30 2 *", "bad day-of-month"),
        ("0 0 * * 5L/2", "has a"),
        ("0 0 */31 2 1#5", "never comes"),
    ],
)
def test_a_wrong_schedule_names_its_cause(schedule, cause):
    with pytest.raises(ValueError, match=cause):
        cron.expression(schedule)


def test_no_text_raises_anything_but_a_value_error():
    chance, parts = random.Random(1), [*"*/,-#LW?", "0", "5", "31", "mon", "FEB", "٣", "²"]
    for _ in range(1000):
        fields = ["*"] * 5
        fields[chance.randrange(5)] = "".join(chance.choices(parts, k=chance.randint(1, 4)))
        try:
            table = Timetable(" ".join(fields), "UTC")
        except ValueError:
            continue
        assert table.latest(utc("2026-06-01")) <= utc("2026-06-01") < table.after(utc("2026-06-01"))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("europe/berlin", "did you mean Europe/Berlin"),
        ("New York", "did you mean America/New_York"),
        ("+02:00", "give one like"),
        ("../zones", "give one like"),
    ],
)
def test_a_wrong_zone_gets_a_hint(name, hint):
    with pytest.raises(ValueError, match=hint):
        cron.zone(name)


def test_a_time_that_daylight_saving_skips_or_repeats_runs_once():
    spring = times("30 2 * * *", "Europe/Berlin", "2026-03-28T00:00", 3)
    assert spring == ["28 01:30", "29 01:00", "30 00:30"]
    autumn = times("30 2 * * *", "Europe/Berlin", "2026-10-24T00:00", 3)
    assert autumn == ["24 00:30", "25 00:30", "26 01:30"]
    hourly = times("30 * * * *", "Europe/Berlin", "2026-10-25T00:00", 3)
    assert hourly == ["25 00:30", "25 01:30", "25 02:30"]


@pytest.mark.parametrize(
    "schedule", ["30 2 * * *", "0,30 1-3 * * *", "*/20 * * * *", "0 */2 * * *"]
)
@pytest.mark.parametrize("day", ["2026-03-28T22:00", "2026-10-24T22:00"])
def test_the_host_and_the_operator_agree_on_every_time(schedule, day):
    """The host looks back from now, and the operator forward from the last run."""
    table = Timetable(schedule, "Europe/Berlin")
    last = table.latest(utc(day))
    for minutes in range(0, 360, 5):
        now = utc(day) + timedelta(minutes=minutes)
        last = table.after(last) if table.after(last) <= now else last
        assert table.latest(now) == last
