"""The NodeJob resource."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, Field, StrictBool

from nodemesh import cron
from nodemesh.api.base import AGE, Column, Model, Resource, Status, condition_column
from nodemesh.api.program import ProgramSpec
from nodemesh.api.rules import IMMUTABLE, Rule
from nodemesh.api.selector import Selector
from nodemesh.api.values import Duration, Name, ObjectName, TimeZone


def _schedule(text: str) -> str:
    cron.expression(text)
    return text


# The API server cannot judge this, so the operator does, and says so in the status.
Schedule = Annotated[str, Field(max_length=256), AfterValidator(_schedule)]


class NodeJobSpec(ProgramSpec):
    """The desired job. With no schedule, it runs once for each change of any field but
    `suspend`."""

    checks = (
        *ProgramSpec.checks,
        Rule(
            "has(self.command) || has(self.image) || has(self.service) && has(self.args)",
            lambda spec: spec.command or spec.image or (spec.service and spec.args is not None),
            "give command or image; with service, give command or args",
        ),
        Rule(
            "!(has(self.service) && has(self.image))",
            lambda spec: not (spec.service and spec.image),
            "a job with a service runs that service's image; give either service or image",
        ),
        Rule(
            "has(self.schedule) || !has(self.timeZone)",
            lambda spec: spec.schedule is not None or spec.time_zone is None,
            "timeZone needs a schedule",
        ),
    )

    cluster: Annotated[ObjectName, IMMUTABLE]
    """The NodeCluster in this namespace. Immutable."""
    service: Name | None = None
    """A NodeService. The job runs on one of its nodes, with its image, user, variables, volumes
    and firewall rules, to which the job's own variables and volumes are added."""
    placement: Selector | None = None
    """Where it may run. By default, on any member that allows services."""
    schedule: Schedule | None = None
    """When it runs, in cron's five fields, as in "0 3 * * *", or as in @daily."""
    time_zone: TimeZone | None = None
    """The time zone of the schedule, as in Europe/Paris. The default is UTC."""
    timeout: Duration = timedelta(hours=1)
    """How long each attempt may take."""
    retries: Annotated[int, Field(ge=0, le=100, strict=True)] = 0
    """How many more attempts a run gets after one has failed."""
    suspend: StrictBool = False
    """Starts no run but those of `nodemesh job run`. A run that is under way goes on."""


class JobPhase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class RunStatus(Model):
    """One run."""

    id: str
    """The time for which it was scheduled, or a name that starts with `spec` or `manual`."""
    node: str
    """Where it ran."""
    instance: str
    """The ID under which that node had the job."""
    phase: JobPhase
    """How it ended, or `Running`."""
    start_time: datetime
    """When its first attempt began."""
    finish_time: datetime | None = None
    """When its last attempt ended."""
    attempts: int
    """How many attempts it has had."""
    exit_status: int | None = None
    """Of its last attempt, if that is known."""
    message: str | None = None
    """Why its last attempt failed."""
    output: str | None = None
    """The end of what it printed."""


class JobInstanceStatus(Model):
    """The job's place, for as long as it has a schedule or a run to make."""

    id: str
    """Names it on its host."""
    node: str
    """Where it runs."""
    address: str
    """Its address."""
    service: str | None = None
    """The service whose firewall rules it has."""
    leaving: bool | None = None
    """Whether it starts no further run there."""


class NodeJobStatus(Status):
    """What the operator observed."""

    phase: JobPhase | None = None
    """That of the last run, or `Pending` before the first and while a run waits to start."""
    exit_status: int | None = None
    """Of the last run that ended."""
    output: str | None = None
    """The end of what that run printed."""
    history: tuple[RunStatus, ...] | None = None
    """The last 10 runs, the newest first."""
    pending_runs: tuple[str, ...] | None = None
    """The runs that were asked for and have not ended."""
    next_schedule_time: datetime | None = None
    """When the next run is due. It lies in the past if that run is late."""
    last_schedule_time: datetime | None = None
    """The time for which the last scheduled run was due."""
    last_success_time: datetime | None = None
    """When a run last succeeded."""
    instance: JobInstanceStatus | None = None
    image: str | None = None
    """The image of the next run, with its digest."""
    spec_digest: str | None = None
    """Identifies the spec that was last taken up, so that it is not run twice."""


class NodeJob(Resource):
    """A program that runs to its end on one of a cluster's nodes, once or on a schedule."""

    plural = "nodejobs"
    dotted_names = False
    columns = (
        Column("Cluster", ".spec.cluster"),
        Column("Schedule", ".spec.schedule"),
        Column("Phase", ".status.phase"),
        Column("Succeeded", ".status.lastSuccessTime", "date"),
        condition_column("Ready", "Ready"),
        AGE,
        Column("Node", ".status.history[0].node", wide=True),
        Column("Next", ".status.nextScheduleTime", wide=True),
        condition_column("Status", "Ready", "message"),
    )

    spec: NodeJobSpec
    status: NodeJobStatus = NodeJobStatus()
