"""Reconciles one node: sends its agent the next command, and writes its status."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from nodemesh import metrics
from nodemesh.api.base import Key
from nodemesh.api.cluster import Retry
from nodemesh.api.node import AgentInfo, Node, NodeStatus
from nodemesh.controllers.node.channel import Channel
from nodemesh.controllers.node.limiter import ApplyLimiter
from nodemesh.controllers.node.lookout import Lookout
from nodemesh.controllers.runtime import departures
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
from nodemesh.gateway.session import DisconnectedError
from nodemesh.kube.client import ApiError
from nodemesh.planning.core import attempts
from nodemesh.planning.core.attempts import Failure
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.network import discovery
from nodemesh.planning.status.conditions import Problem
from nodemesh.planning.status.node import NodeView, describe_node
from nodemesh.protocol.messages import Drift
from nodemesh.protocol.steps import DISCOVERY

# An apply that ends within this many seconds is never shown as Pending: one write, not two.
QUIET_APPLY = 15
_QUIET_QUEUE = 120
# After an apply, which may have mended a link, gossip gets at least this long.
_SETTLE = 5


@dataclass
class _Tracked:
    """One node's attempts. `progress` starts from its status, and so survives our restart."""

    uid: str | None
    progress: NodeStatus = field(default_factory=NodeStatus)
    channel: Channel | None = None
    busy: bool = False
    quiet_until: float = 0
    apply_requested: bool = False
    inspection_due: bool = False


def _now() -> datetime:
    return datetime.now(UTC)


class NodeController:
    def __init__(self, world: World, tasks: asyncio.TaskGroup, timeout: float) -> None:
        self.queue = WorkQueue("Node", self._reconcile, tasks)
        self.lookout = Lookout(world, self.queue.add)
        self._world = world
        self._tasks = tasks
        self._timeout = timeout
        self._limiter = ApplyLimiter()
        self._tracked: dict[Key, _Tracked] = {}

    def request(self, key: Key) -> None:
        """Apply now, whether the node has converged or is waiting to retry."""
        tracked = self._track(key)
        tracked.apply_requested = True
        tracked.progress = attempts.wait_ended(tracked.progress, _now())
        self.queue.add(key)

    def retry(self, key: Key) -> None:
        """End the wait after a failed attempt, since what was in its way has gone."""
        tracked = self._track(key)
        tracked.progress = attempts.wait_ended(tracked.progress, _now())
        self.queue.add(key)

    def inspect(self, key: Key) -> None:
        if self._world.session(key):
            self._track(key).inspection_due = True
            self.queue.add(key)

    def note_drift(self, key: Key, drift: Drift) -> None:
        if drift.repaired:
            metrics.DRIFTS.labels("agent").inc()
            self._warn(key, "DriftRepaired", f"the agent repaired: {'; '.join(drift.repaired)}")
        if channel := self._track(key).channel:
            before, channel.drift = channel.drift, drift.remaining
            self._report_drift(key, before, channel.drift)
            self.queue.add(key)

    def _track(self, key: Key) -> _Tracked:
        node = self._world.nodes.get(key)
        uid = node.metadata.uid if node else None
        tracked = self._tracked.setdefault(key, _Tracked(uid=None))
        if tracked.uid != uid:
            tracked.uid, tracked.progress = uid, _progress_of(node)
        session = self._world.session(key)
        if session is None:
            tracked.channel = None
        elif tracked.channel is None or tracked.channel.session is not session:
            tracked.channel = Channel(session, self._timeout)
            tracked.inspection_due = False
            self._report_drift(key, (), tracked.channel.drift)
        return tracked

    async def _reconcile(self, key: Key) -> float | None:
        world = self._world
        node = world.nodes.get(key)
        if node and node.deleting:
            if (wait := await departures.finalize(world, node)) is not None:
                return wait
        elif node:
            await world.nodes.set_finalizer(node, present=True)
            await departures.record_move(world, node)

        # No await from here to the status write, so all of it judges one state of the world.
        node, record = world.nodes.get(key), world.records.nodes[key]
        tracked = self._track(key)
        node = node if node and not node.deleting else None
        if (session := world.presence.session(key)) and tracked.channel is None:
            session.abort()  # Its identity has ended.
        plan = None
        if node and node.spec.cluster and not record.leave:
            cluster_key = key.sibling(node.spec.cluster)
            plan, cluster = world.plans.get(cluster_key), world.clusters.get(cluster_key)
            if cluster and not _has_planned(plan, node, record):
                if stall := world.stalls.get(cluster_key):
                    await self._publish(node, tracked, None, stall)
                return None  # The cluster's reconciliation wakes us when it has.
        self._update_progress(key, tracked, node, plan)
        deadline = self._confirm(key, tracked, plan)
        if tracked.channel and not tracked.busy:
            self._command(key, tracked, tracked.channel, plan)

        if node:
            quiet = tracked.quiet_until - time.monotonic()
            unconfirmed = tracked.channel is not None and tracked.channel.applied_at is not None
            if (tracked.busy or unconfirmed) and quiet > 0 and not record.leave:
                return min(quiet, deadline or quiet, QUIET_APPLY)
            await self._publish(node, tracked, plan)
        elif not (record.leave or tracked.busy or tracked.channel):
            del self._tracked[key]
        due = tracked.progress.next_attempt_time
        waits = [deadline, (due - _now()).total_seconds() if due else None]
        return min((wait for wait in waits if wait and wait > 0), default=None)

    async def _publish(
        self, node: Node, tracked: _Tracked, plan: Plan | None, stall: Problem | None = None
    ) -> None:
        world, key, channel = self._world, node.key, tracked.channel
        record = world.records.nodes[key]
        reachable = world.presence.reachable(key) and record.identity is not None
        asked = tracked.apply_requested and reachable and not (plan and plan.suspended)
        view = NodeView(
            node,
            record,
            plan,
            tracked.progress,
            reachable,
            drift=channel.drift if channel else (),
            report=channel.session.report if channel else None,
            awaits_quorum=world.awaits_quorum(key),
            stall=stall,
            unsettled=asked or bool(channel and plan and not channel.rests_at(plan.desired)),
        )
        await world.nodes.write_status(node, describe_node(view, node.status, _now()))

    def _update_progress(
        self, key: Key, tracked: _Tracked, node: Node | None, plan: Plan | None
    ) -> None:
        """Take in all that bears on the next attempt: a new mesh, a new agent, a request."""
        mesh_id = plan.desired.position.mesh_id if plan else None
        progress = attempts.for_mesh(tracked.progress, mesh_id)
        if plan is None and not self._world.records.nodes[key].leave:
            progress = attempts.succeeded(progress, None)
        if node and node.reconcile_request != progress.last_handled_reconcile_at:
            progress = progress.but(last_handled_reconcile_at=node.reconcile_request)
            if node.reconcile_request is not None:
                tracked.apply_requested = True
                progress = attempts.wait_ended(progress, _now())
        if channel := tracked.channel:
            hello = channel.session.hello
            if progress.agent and progress.agent.run_id != hello.run_id:
                progress = attempts.wait_ended(progress, _now())
            abilities = tuple(f"{name}/{v}" for name, v in sorted(hello.capabilities.items()))
            agent = AgentInfo(version=hello.version, capabilities=abilities, run_id=hello.run_id)
            progress = progress.but(agent=agent)
        tracked.progress = progress
        if channel and plan and not tracked.busy:
            if not plan.suspended:  # Its mesh may then differ from its revision's.
                channel.recognise(plan.desired)
            rollback, channel.rollback = channel.rollback, None
            if rollback and rollback.position == plan.desired.position:
                self._fail(key, tracked, plan, Failure(rollback.reason))

    def _confirm(self, key: Key, tracked: _Tracked, plan: Plan | None) -> float | None:
        """Discovery has the last word on an apply. Return the seconds until it must be given."""
        channel, member = tracked.channel, self._world.records.nodes[key].membership
        if not (channel and plan and member):
            self.lookout.forget(key)
            return None
        if tracked.busy or channel.holds != plan.desired.position:
            return None
        revision, attempt = plan.desired.position.revision, tracked.progress.failed_attempt
        doubt = self.lookout.doubt(key, member.cluster)
        if doubt is None:
            mended = attempt and (attempt.step, attempt.revision) == (DISCOVERY, revision)
            if channel.applied_at is not None or (mended and not channel.drift):
                channel.applied_at = None
                self._succeed(key, tracked, revision)
            return None
        wait = max(doubt.deadline, (channel.applied_at or 0) + _SETTLE) - time.monotonic()
        if wait > 0:
            return wait
        if channel.applied_at is not None or not attempt:
            channel.applied_at = None
            others = {r.step for r in attempts.requirements(plan.desired, key.name)} - {DISCOVERY}
            error = discovery.complaint(doubt.missed, plan.spec.network.port)
            self._fail(key, tracked, plan, Failure(error, DISCOVERY, tuple(sorted(others))))
        return None

    def _command(self, key: Key, tracked: _Tracked, channel: Channel, plan: Plan | None) -> None:
        def start(command: Callable[[], Awaitable[object]], quiet: float = 0) -> None:
            tracked.busy, tracked.quiet_until = True, time.monotonic() + quiet
            self._tasks.create_task(self._run(key, tracked, command))

        record, progress = self._world.records.nodes[key], tracked.progress
        paused = record.cluster is not None and self._world.suspended(key.sibling(record.cluster))
        if channel.paused != paused:
            channel.paused = paused
            self._tasks.create_task(channel.send_pause())
        if record.leave:
            if command := None if paused else self._parting_command(key, tracked, channel):
                start(command)
            return
        member = plan and plan.desired.mesh.members.get(key.name)
        keys = channel.session.report.keys or (channel.session.hello.public_key,)
        if not plan or not member or member.via or member.public_key not in keys:
            return
        position = plan.desired.position
        if channel.applied_at is not None and channel.holds == position:
            return
        in_step = channel.holds == position and progress.applied_revision == position.revision
        wanted = progress.failed_attempt or channel.drift or tracked.apply_requested or not in_step
        if wanted and not (paused or plan.suspended):
            if not attempts.must_wait(progress, position.revision, _now()):
                tracked.apply_requested = False
                start(lambda: self._apply(key, tracked, channel, plan), _QUIET_QUEUE)
        elif tracked.inspection_due:
            tracked.inspection_due = False
            start(lambda: self._inspect(key, tracked, channel, plan))

    def _parting_command(
        self, key: Key, tracked: _Tracked, channel: Channel
    ) -> Callable[[], Awaitable[object]] | None:
        world = self._world
        if not world.awaits_quorum(key):
            waiting = attempts.must_wait(tracked.progress, None, _now())
            return None if waiting else partial(self._leave, key, tracked, channel)
        # Until it is out of the quorum it must know its peers, among them its successor.
        plan = world.plans.get(key.sibling(world.records.nodes[key].cluster or ""))
        if plan is None or plan.suspended or key.name not in plan.desired.mesh.members:
            return None
        known = plan.desired.position in (channel.holds, channel.attempted)
        return None if known else partial(channel.apply, plan.desired)

    async def _run(
        self, key: Key, tracked: _Tracked, command: Callable[[], Awaitable[object]]
    ) -> None:
        with contextlib.suppress(DisconnectedError):
            await command()
        tracked.busy = False
        self.queue.add(key)

    async def _apply(self, key: Key, tracked: _Tracked, channel: Channel, plan: Plan) -> None:
        async def apply() -> Failure | None:
            tracked.quiet_until = time.monotonic() + QUIET_APPLY  # The wait for a turn is ours.
            return await channel.apply(plan.desired)

        members = 0 if channel.takes_delta else len(plan.desired.mesh.members)
        failure, position = await self._limiter.run(apply, members), plan.desired.position
        if failure and tracked.progress.mesh_id == position.mesh_id:
            self._fail(key, tracked, plan, failure)

    def _succeed(self, key: Key, tracked: _Tracked, revision: int) -> None:
        before, node = tracked.progress, self._world.nodes.get(key)
        tracked.progress = attempts.succeeded(before, revision)
        if node and (before.applied_revision is None or before.failed_attempt):
            self._world.events.normal(node, "Converged", f"applied revision {revision}")

    async def _inspect(self, key: Key, tracked: _Tracked, channel: Channel, plan: Plan) -> None:
        before = channel.drift
        if failure := await channel.inspect():
            self._fail(key, tracked, plan, failure)
        self._report_drift(key, before, channel.drift)

    async def _leave(self, key: Key, tracked: _Tracked, channel: Channel) -> None:
        world = self._world
        cluster = world.records.nodes[key].cluster or ""
        answer = await channel.leave()
        if not isinstance(answer, Failure):
            # The host's key went with its membership; its next Hello brings a new one.
            channel.session.abort()
            try:
                await world.records.nodes.update(key, NodeRecord.left)
            except ApiError as error:
                answer = Failure(f"the leave could not be recorded: {error}")
        if isinstance(answer, Failure):
            plan = world.plans.get(key.sibling(cluster))
            retry = plan.spec.retry if plan else Retry()
            tracked.progress = attempts.failed(tracked.progress, None, answer, retry, _now())
            self._warn(key, "LeaveFailed", answer.error)
            return
        tracked.progress = attempts.succeeded(tracked.progress, None)
        if node := world.nodes.get(key):
            world.events.normal(node, "Left", f"left {cluster}: {'; '.join(answer.verified)}")

    def _fail(self, key: Key, tracked: _Tracked, plan: Plan, failure: Failure) -> None:
        revision = plan.desired.position.revision
        tracked.progress = attempts.failed(
            tracked.progress, revision, failure, plan.spec.retry, _now()
        )
        self._warn(key, "ApplyFailed", f"revision {revision}: {failure.error}")

    def _report_drift(self, key: Key, before: tuple[str, ...], after: tuple[str, ...]) -> None:
        if after and after != before:
            metrics.DRIFTS.labels("operator").inc()
            self._warn(key, "DriftDetected", "; ".join(after))

    def _warn(self, key: Key, reason: str, message: str) -> None:
        if node := self._world.nodes.get(key):
            self._world.events.warning(node, reason, message)


def _progress_of(node: Node | None) -> NodeStatus:
    """A status's `error` is part of the progress only if an attempt caused it."""
    status = node.status if node else NodeStatus()
    return status if status.failed_attempt else status.but(error=None)


def _has_planned(plan: Plan | None, node: Node, record: NodeRecord) -> bool:
    name = node.metadata.name
    if plan is None or plan.considered.get(name) != (node.metadata.uid, node.metadata.generation):
        return False
    return record.membership is not None or name in plan.node_problems or plan.suspended
