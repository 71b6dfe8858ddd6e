"""Takes what hosts report of a job's runs into its record."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.cron import Timetable
from nodemesh.planning.jobs.records import JobRecord, PastRun
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.protocol.jobs import KEPT_RUNS, JobState, Run, scheduled_id
from nodemesh.protocol.report import Report

# A run whose time lies further ahead was made by a wrong clock, and says nothing of the next.
_CLOCK_ERROR = timedelta(hours=1)
_HOST_GONE = "its host left or was reinstalled before it reported a result, so it may have run"


def state_of(record: JobRecord, report: Report | None) -> JobState | None:
    return report.runs.get(record.placement.id) if report and record.placement else None


def reported(record: JobRecord, hosts: Hosts) -> JobState | None:
    """What its host says of it now, if that host is a member and is connected."""
    host = hosts.get(record.placement.node) if record.placement else None
    return state_of(record, host.report if host else None)


def is_running(record: JobRecord, hosts: Hosts) -> bool:
    state = reported(record, hosts)
    return state is not None and not all(run.finished for run in state.runs)


def timetable(record: JobRecord) -> Timetable | None:
    """None unless it has a schedule that is in force."""
    spec = record.parsed_spec
    if spec is None or spec.schedule is None or spec.suspend:
        return None
    return Timetable(spec.schedule, spec.time_zone or "UTC")


def settled_until(record: JobRecord, now: datetime) -> datetime:
    """No time of the schedule up to this one is owed a run."""
    last = record.last_scheduled
    credible = last if last and last < now + _CLOCK_ERROR else None
    return max(filter(None, (record.since, credible)), default=now)


def _fuller(known: Run, run: Run) -> Run:
    """A host shortens the texts in a long report, and that must not shorten what is on record."""
    before, now = ((one.phase, one.attempts, one.exit_status) for one in (known, run))
    return known if before == now and len(known.message) >= len(run.message) else run


def _with_runs(record: JobRecord, runs: Sequence[Run]) -> JobRecord:
    placed = record.placement
    assert placed
    known = {past.run.id: past.run for past in record.history if past.placement == placed.id}
    listed = {run.id for run in runs}
    # A host leaves earlier runs out of a long report. One that was under way has ended unseen.
    history = [
        past
        for past in record.history
        if past.placement != placed.id or (past.run.id not in listed and past.run.finished)
    ]
    for run in runs:
        history.append(PastRun(placed.node, placed.id, _fuller(known.get(run.id, run), run)))
    ended = {run.id for run in runs if run.finished}
    requested = tuple(run for run in record.requested if run not in ended)
    sent = tuple(run for run in requested if run in placed.sent or run in listed)
    scheduled = next((run.scheduled for run in reversed(runs) if run.scheduled), None)
    return replace(
        record,
        requested=requested,
        placement=replace(placed, sent=sent),
        history=tuple(history[-KEPT_RUNS:]),
        last_scheduled=scheduled or record.last_scheduled,
    )


def with_report(record: JobRecord, report: Report | None) -> JobRecord:
    """The runs of a deleted job are not those of a new one with its name."""
    state = state_of(record, report)
    if state is None or record.placement is None or record.placement.stopping:
        return record
    record = _with_runs(record, state.runs)
    return replace(record, last_success=state.last_success or record.last_success)


def with_host_gone(record: JobRecord, now: datetime) -> JobRecord:
    """Each run that the host may have begun counts as failed, and is not made again."""
    placed, now = record.placement, now.replace(microsecond=0)
    assert placed
    if placed.stopping:
        return record
    own = (past.run for past in record.history if past.placement == placed.id)
    runs = {run.id: run for run in own if not run.finished}
    runs |= {run: Run(run, "Running", now) for run in placed.sent if run not in runs}
    if (times := timetable(record)) and (due := times.latest(now)) > settled_until(record, now):
        runs[scheduled_id(due)] = Run(scheduled_id(due), "Running", due, scheduled=due)
    failed = [replace(r, phase="Failed", finished=now, message=_HOST_GONE) for r in runs.values()]
    return _with_runs(record, failed)
