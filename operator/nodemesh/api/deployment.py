"""The HostDeployment resource."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import Field, StrictBool

from nodemesh.api.base import AGE, Column, Model, Resource, Status, condition_column
from nodemesh.api.program import Variable, VariablesSource
from nodemesh.api.rules import IMMUTABLE, KeyedBy
from nodemesh.api.selector import Selector
from nodemesh.api.values import Command, Duration, ObjectName


class HostDeploymentSpec(Model):
    """The desired rollout. Its commands run as root, and no shell reads them."""

    cluster: Annotated[ObjectName, IMMUTABLE]
    """The NodeCluster in this namespace. Immutable."""
    selector: Selector
    """The hosts to update. Those in maintenance are skipped, unless `includeMaintenance` is set."""
    include_maintenance: StrictBool = False
    """Also updates the selected hosts that are in maintenance."""
    revision: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=256)]
    """`apply` runs once on each host for each value, which it finds in `NODEMESH_REVISION`."""
    apply: Command
    """Makes the change. It may reboot the host."""
    health_check: Command | None = None
    """Is tried after `apply` until it succeeds, or `timeout` has passed."""
    rollback: Command | None = None
    """Undoes a failed change. `NODEMESH_PREVIOUS_REVISION` holds the last good revision."""
    env: Annotated[tuple[Variable, ...], Field(max_length=128), KeyedBy("name")] = ()
    """The commands' environment. Values from Secrets are hidden in the status."""
    env_from: Annotated[tuple[VariablesSource, ...], Field(max_length=16)] = ()
    """More variables. A later entry overrides an earlier one, and `env` overrides all."""
    drain: StrictBool = False
    """Hands a host's instances over first, and waits rather than stop a service's only one."""
    max_unavailable: Annotated[int, Field(ge=1, le=5000, strict=True)] = 1
    """How many of the selected hosts may be in flight at once, in this or another deployment."""
    timeout: Duration = timedelta(minutes=10)
    """How long each of `apply`, the health check and `rollback` may take."""
    suspend: StrictBool = False
    """Pauses the rollout: it starts on no further host."""
    cancel: StrictBool = False
    """Starts no further host, and stops the commands that are running. Nothing is rolled back."""


class DeploymentPhase(StrEnum):
    PENDING = "Pending"
    PROGRESSING = "Progressing"
    SUSPENDED = "Suspended"
    CANCELLED = "Cancelled"
    HALTED = "Halted"
    COMPLETE = "Complete"


class HostFailure(Model):
    """A host on which this revision failed."""

    node: str
    """The host."""
    message: str
    """What failed, the end of its output, and whether it was rolled back."""


class HostLoss(Model):
    """Something that no other host can stand in for."""

    node: str
    """The host."""
    message: str
    """What it is."""


class HostDeploymentStatus(Status):
    """What the operator observed."""

    phase: DeploymentPhase | None = None
    """Where the rollout stands."""
    selected: int | None = None
    """How many hosts are selected."""
    updated: int | None = None
    """How many of them have this revision, and passed its health check."""
    failed: int | None = None
    """On how many of them this revision failed."""
    in_flight: tuple[str, ...] | None = None
    """The hosts that are being updated; the first 100."""
    failures: tuple[HostFailure, ...] | None = None
    """The first 20 failures, and the state of each host on which it was cancelled."""
    cannot_spare: tuple[HostLoss, ...] | None = None
    """What the cluster cannot spare on the hosts that are still to be updated; the first 20."""
    next_window: datetime | None = None
    """When the maintenance window opens for which it waits."""


class HostDeployment(Resource):
    """A change that rolls through hosts, a few at a time. Whoever may write one is root on them."""

    plural = "hostdeployments"
    columns = (
        Column("Cluster", ".spec.cluster"),
        Column("Revision", ".spec.revision"),
        Column("Phase", ".status.phase"),
        Column("Selected", ".status.selected", "integer"),
        Column("Updated", ".status.updated", "integer"),
        Column("Failed", ".status.failed", "integer"),
        AGE,
        condition_column("Status", "Ready", "message", wide=True),
    )

    spec: HostDeploymentSpec
    status: HostDeploymentStatus = HostDeploymentStatus()
