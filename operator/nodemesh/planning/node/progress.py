"""One node's progress, as a state machine with no I/O and no clock.

The caller reports what happens (a connection, drift, an answer), and calls `advance` with the
node's present target. That returns the command to send, if one is due.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import AgentInfo, NodeStatus
from nodemesh.errors import one_line
from nodemesh.planning.core.views import View
from nodemesh.planning.network import discovery
from nodemesh.planning.node import attempts
from nodemesh.planning.node.attempts import Failure
from nodemesh.protocol.messages import Applied, Hello, Inspected, Left, Position, Rollback
from nodemesh.protocol.steps import DISCOVERY, Permission
from nodemesh.protocol.upgrades import UpgradeState

# An apply that ends this soon is never shown as Pending, which saves a status write.
QUIET_APPLY = timedelta(seconds=15)
# Nor is an apply shown as Pending while it waits this long in the operator's own queue.
_QUIET_QUEUE = timedelta(seconds=120)
# This is longer than the heartbeat takes to find a dead host, so its peers are not blamed for it.
DISCOVERY_TIMEOUT = timedelta(seconds=20)
# An apply may have mended a link, so gossip gets at least this long after one.
_DISCOVERY_AFTER_APPLY = timedelta(seconds=5)


@dataclass(frozen=True)
class Target:
    """What a node is to do now."""

    spec: NodeClusterSpec
    mesh_id: str | None = None
    revision: int = 0
    view: View | None = None  # Absent while its host is no peer.
    view_is_exact: bool = True  # False if a suspension hides what the revision's view was.
    suspended: bool = False
    leaving: bool = False  # With a view, it must first be taken out of the quorum.

    @property
    def position(self) -> Position:
        return Position(self.mesh_id or "", self.revision, self.view.digest if self.view else "")


class Verb(Enum):
    APPLY = auto()
    INSPECT = auto()
    LEAVE = auto()


class Command(NamedTuple):
    verb: Verb
    target: Target
    base: tuple[Position, View] | None = None  # What the agent holds, for a delta.


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = True


@dataclass
class _Connection:
    """What is known only for as long as one connection lasts."""

    agent: AgentInfo
    holds: Position | None
    rollback: Rollback | None
    drift: tuple[str, ...] = ()
    held_view: View | None = None
    last_sent: str | None = None  # A view's digest.
    unconfirmed_since: datetime | None = None  # From a good answer until discovery converges.
    inspection_due: bool = False


def _describe_agent(hello: Hello) -> AgentInfo:
    state = hello.report.upgrade or UpgradeState()
    obstacle = one_line(state.obstacle) if Permission.UPGRADES in hello.capabilities else ""
    return AgentInfo(
        version=hello.version,
        capabilities=tuple(f"{name}/{v}" for name, v in sorted(hello.capabilities.items())),
        run_id=hello.run_id,
        bundle=state.bundle,
        architecture=state.architecture,
        upgrade_obstacle=obstacle or None,
    )


class Progress:
    def __init__(self) -> None:
        self.status = NodeStatus()  # The fields that record attempts.
        self.command: Command | None = None  # The one that is under way.
        self.events: list[Event] = []  # The caller posts and clears them.
        self.apply_requested = False
        self._connection: _Connection | None = None
        self._capabilities: dict[str, int] = {}
        self._failed_view: str | None = None
        self._missing_since: dict[str, datetime] = {}
        self._discovery_deadline: datetime | None = None
        self._quiet_until: datetime | None = None
        self._retry_after_command = False

    @property
    def drift(self) -> tuple[str, ...]:
        return self._connection.drift if self._connection else ()

    @property
    def holds_a_view(self) -> bool:
        return self._connection is not None and self._connection.holds is not None

    def resume(self, status: NodeStatus) -> None:
        """Go on from a stored status. Its `error` is kept only if an attempt caused it."""
        self.status = status if status.failed_attempt else status.but(error=None)
        self._failed_view = None

    def connected(self, hello: Hello) -> None:
        self._connection = _Connection(_describe_agent(hello), hello.holds, hello.rollback)
        self._capabilities = hello.capabilities
        self.drifted(hello.drift)

    def disconnected(self) -> None:
        self._connection, self._missing_since = None, {}

    def drifted(self, drift: tuple[str, ...]) -> None:
        if self._connection:
            if drift and drift != self._connection.drift:
                self.events.append(Event("DriftDetected", "; ".join(drift)))
            self._connection.drift = drift

    def request_apply(self, now: datetime) -> None:
        self.apply_requested = True
        self.retry_now(now)

    def note_request(self, annotation: str | None, now: datetime) -> None:
        """Take in the Node's own reconcile request, which counts once for each new value."""
        if annotation != self.status.last_handled_reconcile_at:
            self.status = self.status.but(last_handled_reconcile_at=annotation)
            if annotation is not None:
                self.request_apply(now)

    def request_inspection(self) -> None:
        if self._connection:
            self._connection.inspection_due = True

    def retry_now(self, now: datetime) -> None:
        """End the backoff, also that which follows if the command under way fails."""
        self._retry_after_command = self.command is not None
        self._end_wait(now)

    def _end_wait(self, now: datetime) -> None:
        if self.status.next_attempt_time and now < self.status.next_attempt_time:
            self.status = self.status.but(next_attempt_time=now.replace(microsecond=0))

    def advance(self, target: Target, missing: list[str], now: datetime) -> Command | None:
        """`missing` is what keeps the node's discovery from converging."""
        self._discovery_deadline = None
        self._follow(target)
        if connection := self._connection:
            self._note_agent(connection.agent, now)
        if connection is None or self.command:
            return None
        if target.view and not target.leaving:
            self._judge_host(connection, target, missing, now)
        if verb := self._next_verb(connection, target, now):
            holds, view = connection.holds, connection.held_view
            self.command = Command(verb, target, (holds, view) if holds and view else None)
            self._quiet_until = now + _QUIET_QUEUE if verb is Verb.APPLY else None
            if verb is not Verb.INSPECT:
                connection.holds = connection.held_view = connection.unconfirmed_since = None
                connection.last_sent, self.apply_requested = target.position.digest, False
        return self.command

    def sent(self, now: datetime) -> None:
        """The apply has left the operator's queue."""
        self._quiet_until = now + QUIET_APPLY

    def answered(self, answer: Applied | Inspected | Left | Failure | None, now: datetime) -> None:
        """None means that the connection ended first, which is no failed attempt."""
        command, self.command = self.command, None
        retry, self._retry_after_command = self._retry_after_command, False
        if command is None or answer is None:
            return
        target = command.target
        if command.verb is Verb.LEAVE and isinstance(answer, Failure):
            self.status = attempts.failed(self.status, None, answer, target.spec.retry, now)
            self.events.append(Event("LeaveFailed", answer.error))
        elif command.verb is Verb.LEAVE:
            self.status = attempts.succeeded(self.status, None)
        elif isinstance(answer, Inspected):
            self.drifted(answer.drift)
        elif isinstance(answer, Applied) and target.view:
            self._applied(answer, target, target.view, now)
        elif isinstance(answer, Failure):
            self._fail(answer, target, now)
        if retry:
            self._end_wait(now)

    def lacks(self, target: Target) -> bool:
        """Whether the connected host is known not to have its view, or has yet to confirm it."""
        connection = self._connection
        return connection is not None and (
            not self._holds(target) or connection.unconfirmed_since is not None
        )

    def is_untouched_by(self, target: Target) -> bool:
        """Whether the host has had the target's view since an earlier revision."""
        held = self._connection.holds if self._connection else None
        return held is not None and held.revision < target.revision and self._holds(target)

    def is_quiet(self, now: datetime) -> bool:
        """Whether the status should wait for the outcome of an apply."""
        unconfirmed = self._connection and self._connection.unconfirmed_since
        return bool((self.command or unconfirmed) and self._quiet_until and now < self._quiet_until)

    def next_deadline(self, now: datetime) -> datetime | None:
        """When time alone makes `advance` or `is_quiet` worth calling again."""
        # Nothing wakes the caller when the apply leaves the queue, so it checks at intervals.
        quiet = self._quiet_until and min(self._quiet_until, now + QUIET_APPLY)
        times = (self._discovery_deadline, self.status.next_attempt_time)
        due = (*times, quiet if self.is_quiet(now) else None)
        return min((time for time in due if time and time > now), default=None)

    def _note_agent(self, agent: AgentInfo, now: datetime) -> None:
        known = self.status.agent
        if known and known.run_id != agent.run_id:
            self._end_wait(now)  # A restart may have mended what failed.
        if known is not agent:
            self.status = self.status.but(agent=agent)

    def _follow(self, target: Target) -> None:
        """Carry the outcome so far over to a new mesh or revision."""
        mesh_id = None if target.leaving else target.mesh_id
        if self.status.mesh_id != mesh_id:  # Revisions and failures mean nothing in another mesh.
            self.status = attempts.succeeded(self.status, None).but(mesh_id=mesh_id)
        failed = self.status.failed_attempt
        if target.mesh_id is None and not target.leaving:
            self.status = attempts.succeeded(self.status, None)
        elif failed and failed.revision is not None and target.view and target.view_is_exact:
            if failed.revision == target.revision:
                self._failed_view = target.view.digest
            elif self._failed_view == target.view.digest:
                # The same view would fail in the same way, so the wait goes on.
                self.status = self.status.but(failed_attempt=failed.but(revision=target.revision))

    def _judge_host(
        self, connection: _Connection, target: Target, missing: list[str], now: datetime
    ) -> None:
        rollback, connection.rollback = connection.rollback, None
        if rollback and rollback.position.digest == target.position.digest:
            self._fail(Failure(rollback.reason), target, now)
        if not (connection.holds and self._holds(target)):
            return
        if target.view_is_exact:
            connection.held_view = target.view
        failed, unconfirmed = self.status.failed_attempt, connection.unconfirmed_since
        verified = (self.status.applied_revision or 0) >= connection.holds.revision
        if verified and not (failed or unconfirmed):
            # The revision changed only other nodes' views.
            self.status = self.status.but(applied_revision=target.revision)
        self._missing_since = {name: self._missing_since.get(name, now) for name in missing}
        if missing:
            self._await_discovery(connection, target, now)
        elif unconfirmed or (failed and failed.step == DISCOVERY and not connection.drift):
            if self.status.applied_revision is None or failed:
                self.events.append(Event("Converged", f"applied revision {target.revision}", False))
            connection.unconfirmed_since = None
            self.status = attempts.succeeded(self.status, target.revision)

    def _await_discovery(self, connection: _Connection, target: Target, now: datetime) -> None:
        unconfirmed = connection.unconfirmed_since
        deadline = min(self._missing_since.values()) + DISCOVERY_TIMEOUT
        deadline = max(deadline, unconfirmed + _DISCOVERY_AFTER_APPLY) if unconfirmed else deadline
        if now < deadline:
            self._discovery_deadline = deadline
        elif target.view and (unconfirmed or not self.status.failed_attempt):
            connection.unconfirmed_since = None
            error = discovery.complaint(list(self._missing_since), target.spec.network.port)
            others = tuple(sorted(target.view.requirements.keys() - {DISCOVERY}))
            self._fail(Failure(error, DISCOVERY, others), target, now)

    def _next_verb(self, connection: _Connection, target: Target, now: datetime) -> Verb | None:
        status, holds = self.status, self._holds(target)
        waiting = status.next_attempt_time is not None and now < status.next_attempt_time
        if target.leaving and target.suspended:
            return None
        if target.leaving and target.view is None:
            return None if waiting and attempts.has_failed(status, None) else Verb.LEAVE
        if target.leaving:  # Until it is out of the quorum, it must know its peers.
            return None if holds or connection.last_sent == target.position.digest else Verb.APPLY
        if target.view is None or (holds and connection.unconfirmed_since):
            return None
        current = holds and status.applied_revision == target.revision
        wanted = status.failed_attempt or connection.drift or self.apply_requested or not current
        if target.suspended or not wanted:
            due, connection.inspection_due = connection.inspection_due, False
            return Verb.INSPECT if due else None
        return None if waiting and attempts.has_failed(status, target.revision) else Verb.APPLY

    def _applied(self, answer: Applied, target: Target, view: View, now: datetime) -> None:
        if failure := attempts.judge(answer, target.position, view, self._capabilities):
            self._fail(failure, target, now)
        elif connection := self._connection:
            connection.holds, connection.held_view, connection.drift = target.position, view, ()
            connection.unconfirmed_since = None if target.leaving else now

    def _fail(self, failure: Failure, target: Target, now: datetime) -> None:
        if target.leaving or self.status.mesh_id != target.mesh_id:
            return  # The node is no longer in that mesh.
        self.status = attempts.failed(self.status, target.revision, failure, target.spec.retry, now)
        self._failed_view = target.position.digest
        self.events.append(Event("ApplyFailed", f"revision {target.revision}: {failure.error}"))

    def _holds(self, target: Target) -> bool:
        """Whether the host says that it has the target's view, under any revision number."""
        held = self._connection.holds if self._connection else None
        if held is None or held.mesh_id != target.mesh_id:
            return False
        if target.view_is_exact:
            return held.digest == target.position.digest
        return target.revision in (held.revision, self.status.applied_revision)
