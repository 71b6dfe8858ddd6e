"""The NodeRequest resource: how a command reaches the operator under its user's own rights."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import AGE, Column, Model, Resource, Status, condition_column
from nodemesh.api.values import ObjectName

MAX_ARGUMENTS = 256 * 1024


class RequestAction(StrEnum):
    FORGET = "Forget"
    LOGS = "Logs"
    SNAPSHOT = "Snapshot"
    RESTORE = "Restore"
    DOCTOR = "Doctor"
    TRACE = "Trace"
    COUNTERS = "Counters"
    GRAPH = "Graph"
    PLAN = "Plan"
    RUN_JOB = "RunJob"
    JOB_OUTPUT = "JobOutput"
    TOP = "Top"
    LIST_VOLUMES = "ListVolumes"
    DELETE_VOLUME = "DeleteVolume"


class NodeRequestSpec(Model):
    """What is asked."""

    action: RequestAction
    """`Forget` drops what is recorded for a node that is gone for good. `Logs` reads a service's
    output. `Snapshot` and `Restore` each carry one chunk of a quorum's data. `Doctor` examines a
    node, and `Graph` a cluster's links. `Plan` says what some objects would change. `Top`
    measures what a cluster's instances use. `ListVolumes` describes the kept volumes, and
    `DeleteVolume` deletes one of a service's.
    `Trace` tries a connection from a node or a service to any address, and `Counters` reads the
    counters and recent drops of a node's firewall.
    `RunJob` starts a run of a job, and `JobOutput` reads a run's output."""
    target: ObjectName
    """The name of what the action concerns, in this namespace."""
    arguments: Annotated[str, Field(max_length=MAX_ARGUMENTS)] = "{}"
    """The action's own arguments, as JSON."""


class NodeRequestStatus(Status):
    """The answer."""

    result: str | None = None
    """The action's own result, as JSON."""


class NodeRequest(Resource):
    """A one-time request to the operator. The `nodemesh` command creates and deletes these."""

    plural = "noderequests"
    columns = (
        Column("Action", ".spec.action"),
        Column("Target", ".spec.target"),
        condition_column("Answer", "Ready", "message"),
        AGE,
    )

    spec: NodeRequestSpec
    status: NodeRequestStatus = NodeRequestStatus()
