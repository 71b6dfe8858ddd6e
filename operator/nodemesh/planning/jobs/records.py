"""What the operator records for a NodeJob."""

from datetime import datetime
from ipaddress import IPv4Address
from typing import Any

from nodemesh.api.job import NodeJobSpec
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.codec import Value
from nodemesh.protocol.jobs import Run
from nodemesh.protocol.programs import Stop


class Placement(Value):
    """A job has at most one, and its host makes one run at a time. So no two runs overlap."""

    id: str  # Of its workload. An edit keeps it, and the host remembers its runs under it.
    node: str
    address: IPv4Address
    service: str | None = None  # Whose firewall rules and volumes it has.
    version: str | None = None  # The version of that service that it runs.
    stop: Stop = Stop()
    pulled: str | None = None  # The key of the image that its host was last seen to have.
    sent: tuple[str, ...] = ()  # The requested runs that its host is told to make.
    # Its service was at 0 replicas when these were sent, and stays stopped until they end.
    exclusive: bool = False
    paused_until: datetime | None = None  # No run starts while its service is being replaced.
    # The revision that brought it, until the other hosts have its address in their rules.
    pending_revision: int = 0
    pending_until: datetime | None = None
    closing: bool = False  # It is given up once its host says that no run is under way.
    stopping: bool = False  # The job was deleted, so the run under way is stopped too.
    # The fingerprint of the host's key. A reinstalled host has another, and remembers no run.
    identity: str | None = None
    departed: bool = False  # Its node left the cluster, so its host stops and forgets it.


class PastRun(Value):
    node: str
    placement: str
    run: Run


class JobRecord(Value):
    cluster: str | None = None
    spec: dict[str, Any] | None = None  # The last one that was valid. A deleted job has none.
    digest: str = ""  # Of the fields whose change makes a run.
    deleted: bool = False  # The record goes once the placement has.
    requested: tuple[str, ...] = ()  # The runs that were asked for and have not ended.
    since: datetime | None = None  # The schedule's times up to here are owed no run.
    placement: Placement | None = None
    history: tuple[PastRun, ...] = ()  # The newest comes last.
    last_scheduled: datetime | None = None
    last_success: datetime | None = None
    image_digest: str | None = None  # What the tag of its own image meant when it was pulled.

    @property
    def parsed_spec(self) -> NodeJobSpec | None:
        return NodeJobSpec.model_validate(self.spec) if self.spec else None


class JobSchedule(Value):
    """What one plan decided for a job."""

    record: JobRecord
    problem: Problem | None = None  # Why it is not placed, or why a requested run has to wait.
    version: str | None = None  # What its host reports once it follows this plan.
    image: str | None = None  # With its digest.
    recheck: datetime | None = None
