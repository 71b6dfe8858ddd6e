"""How users change a job's record: by a spec, by asking for a run, and by deleting the job."""

from datetime import datetime, timedelta
from ipaddress import IPv4Address

from msgspec.structs import replace

from nodemesh.api.job import NodeJob, NodeJobSpec, RunStatus
from nodemesh.errors import NodemeshError
from nodemesh.planning.jobs.records import JobRecord, PastRun, Placement
from nodemesh.protocol import codec
from nodemesh.protocol.jobs import Run

SPEC_RUN = "spec-"


def digest_of(spec: NodeJobSpec) -> str:
    """It does not change when a release adds a field."""
    fields = spec.model_dump(mode="json", exclude={"suspend"}, exclude_defaults=True)
    return codec.digest(fields, 10)


def _timing(spec: NodeJobSpec | None) -> object:
    return spec and (spec.schedule, spec.time_zone, spec.suspend)


def holds_spec(record: JobRecord, job: NodeJob) -> bool:
    return record.spec == job.spec.document()


def with_spec(record: JobRecord, job: NodeJob, now: datetime) -> JobRecord:
    spec, digest = job.spec, digest_of(job.spec)
    if record.cluster != spec.cluster:
        record = JobRecord(spec.cluster)
    earlier, requested = record.parsed_spec, record.requested
    if digest != record.digest:
        # An earlier spec's run is dropped if it has not begun, since it would run this one.
        requested = tuple(run for run in requested if not run.startswith(SPEC_RUN))
        if spec.schedule is None:
            requested += (SPEC_RUN + codec.digest([job.metadata.uid, job.metadata.generation], 8),)
    placed = record.placement
    return replace(
        record,
        placement=placed and replace(placed, sent=tuple(r for r in placed.sent if r in requested)),
        spec=spec.document(),
        digest=digest,
        deleted=False,
        requested=requested,
        since=record.since if _timing(earlier) == _timing(spec) else now.replace(microsecond=0),
        image_digest=record.image_digest if earlier and earlier.image == spec.image else None,
    )


def with_request(record: JobRecord, run: str) -> JobRecord:
    """The run follows any that is under way."""
    begun = {past.run.id for past in record.history}
    if run in begun or run in record.requested:
        return record
    waiting = [other for other in record.requested if other not in begun]
    if manual := [other for other in waiting if not other.startswith(SPEC_RUN)]:
        raise NodemeshError(
            f"the run {manual[0]} has yet to start, and only one may wait; see `nodemesh job list`"
        )
    spec, sent = record.parsed_spec, record.placement.sent if record.placement else ()
    # It stands for the run that a suspension holds back, so resuming does not repeat it.
    replaced = set(waiting) - set(sent) if spec and spec.suspend else set()
    return replace(record, requested=(*(r for r in record.requested if r not in replaced), run))


def deleted(record: JobRecord) -> JobRecord:
    if record.placement is None:
        return JobRecord()
    placement = replace(record.placement, closing=True, stopping=True, sent=())
    return JobRecord(record.cluster, deleted=True, placement=placement)


def _past(listed: RunStatus) -> PastRun:
    run = Run(
        listed.id,
        "Running",
        listed.start_time,
        listed.finish_time,
        listed.attempts,
        listed.exit_status,
        listed.message or "",
        listed.output or "",
    )
    return PastRun(listed.node, listed.instance, replace(run, phase=listed.phase.value))


def rebuilt(job: NodeJob, now: datetime) -> JobRecord:
    """A lost record, from the status. The job keeps its ID, so its host repeats no run."""
    status, placed, placement = job.status, job.status.instance, None
    if placed:
        placement = Placement(
            placed.id,
            placed.node,
            IPv4Address(placed.address),
            placed.service,
            sent=tuple(r.id for r in status.history or () if r.id in (status.pending_runs or ())),
            closing=bool(placed.leaving),
        )
    record = JobRecord(
        job.spec.cluster,
        digest=status.spec_digest or "",
        requested=status.pending_runs or (),
        placement=placement,
        history=tuple(map(_past, reversed(status.history or ()))),
        last_scheduled=status.last_schedule_time,
        last_success=status.last_success_time,
    )
    if job.invalid:
        return record
    record = with_spec(record, job, now)
    if record.digest != status.spec_digest:
        return record
    due, digest = status.next_schedule_time, (status.image or "").partition("@")[2]
    since = due - timedelta(seconds=1) if due else record.since
    return replace(record, since=since, image_digest=digest if job.spec.image and digest else None)
