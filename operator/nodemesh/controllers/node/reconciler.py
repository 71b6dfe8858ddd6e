"""Reconciles a node: feeds its state machine, sends what that decides, and writes its status."""

import contextlib
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from nodemesh import metrics
from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.node import Node, NodePhase, NodeStatus
from nodemesh.controllers.network import holders
from nodemesh.controllers.node import issuer
from nodemesh.controllers.node.limiter import ApplyLimiter
from nodemesh.controllers.node.peers import MissingPeers
from nodemesh.controllers.node.status import StatusWriter
from nodemesh.controllers.quorum.membership import awaits_quorum
from nodemesh.controllers.runtime import departures, finalizers
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.upgrades import status as upgrade_status
from nodemesh.errors import NodemeshError, one_line
from nodemesh.gateway.session import DisconnectedError, ProtocolError, Session
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.pki.certificates import PublicKey
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.node.attempts import Failure
from nodemesh.planning.node.progress import Command, Progress, Target, Verb
from nodemesh.planning.status.conditions import Problem
from nodemesh.planning.status.node import NodeFacts
from nodemesh.protocol import messages
from nodemesh.protocol.messages import Applied, Apply, Drift, Inspected, Issued, Left
from nodemesh.protocol.report import Report
from nodemesh.protocol.steps import DISCOVERY

_DEFAULTS = NodeClusterSpec()


@dataclass
class _Machine:
    """A node's state machine, with the object and the connection that it was last told of."""

    progress: Progress = field(default_factory=Progress)
    uid: str | None = None
    session: Session | None = None
    paused: bool | None = None  # What this connection was last told of local repair.


def _now() -> datetime:
    return datetime.now(UTC)


class NodeReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans, timeout: float) -> None:
        self.loop = ReconcileLoop("Node", self._reconcile, store.nodes)
        self.statuses = StatusWriter(store.nodes)
        self._store, self._agents, self._plans, self._timeout = store, agents, plans, timeout
        self._machines: dict[Key, _Machine] = {}
        self._missing = MissingPeers(store.records.nodes, agents, self.loop.wake)
        self._limiter = ApplyLimiter()
        for index in (store.nodes, store.records.nodes):
            index.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        store.clusters.listeners.append(self._cluster_changed)
        plans.listeners.append(self._plan_changed)
        upgrade_status.watch_nodes(store, self.loop.wake)
        agents.presence.listeners.append(self._agent_changed)
        agents.presence.on_drift = self._drifted
        agents.presence.on_certify = self._certify

    def apply_all(self, cluster: Key) -> None:
        """Have every node apply its view now, whether it has converged or is waiting to retry."""
        for key in map(cluster.sibling, self._store.nodes.group(cluster)):
            self._machine(key).progress.request_apply(_now())
            self.loop.wake(key)

    def inspect_all(self, cluster: Key) -> None:
        for key in map(cluster.sibling, self._store.nodes.group(cluster)):
            if self._agents.session(key):
                self._machine(key).progress.request_inspection()
                self.loop.wake(key)

    def _cluster_changed(self, key: Key, old: NodeCluster | None, new: NodeCluster | None) -> None:
        if _is_paused(old) != _is_paused(new):
            self._plan_changed(key, None, None)

    def _plan_changed(self, key: Key, old: Plan | None, new: Plan | None) -> None:
        affected = new.nodes_affected(old) if new else None
        leaving = (n for n, record in self._store.records.nodes.group(key).items() if record.leave)
        for name in self._store.node_names(key) if affected is None else {*affected, *leaving}:
            self.loop.wake(key.sibling(name))

    def _agent_changed(self, key: Key, old: Report | None, new: Report | None) -> None:
        self.loop.wake(key)
        if not (old and new) or _sees_anyone(old) != _sees_anyone(new):
            self._missing.changed(key)
        if old and new and set(old.held_ports) - set(new.held_ports):
            self._machine(key).progress.retry_now(_now())

    def _drifted(self, key: Key, drift: Drift) -> None:
        if drift.repaired:
            metrics.DRIFTS.labels("agent").inc()
            if node := self._store.nodes.get(key):
                message = f"the agent repaired: {'; '.join(drift.repaired)}"
                self._store.events.warning(node, "DriftRepaired", message)
        self._machine(key).progress.drifted(drift.remaining)
        self.loop.wake(key)

    async def _certify(self, key: Key, name: str, public_key: PublicKey) -> Issued:
        """The view that a host is still applying counts too, although a newer one may exist."""
        plan = self._plans.get(key.sibling(self._store.records.nodes[key].cluster or ""))
        command = self._machines[key].progress.command if key in self._machines else None
        views = (plan and plan.desired.views.of(key.name), command and command.target.view)
        subjects = (view.get(f"private/certificates/{name}") for view in views if view)
        if plan is None or (subject := next(filter(None, subjects), None)) is None:
            raise NodemeshError(f"{key} has no use for the certificate {name}")
        mesh_id, lifetime = plan.desired.position.mesh_id, issuer.lifetime(plan.spec, subject)
        keyring = self._store.keyrings[mesh_id]
        await holders.record_issue(self._store, key, mesh_id, subject, lifetime)
        return issuer.issue(keyring, plan.spec, subject, public_key)

    def _machine(self, key: Key) -> _Machine:
        """Return the node's machine, once it knows of the present object and connection."""
        node, session = self._store.nodes.get(key), self._agents.session(key)
        machine = self._machines.get(key) or self._machines.setdefault(key, _Machine())
        if machine.uid != (uid := node.metadata.uid if node else None):
            machine.uid = uid
            machine.progress.resume(node.status if node else NodeStatus())
        if machine.session is not session:
            machine.session, machine.paused = session, None
            machine.progress.disconnected()
            if session:
                machine.progress.connected(session.hello)
        return machine

    async def _reconcile(self, key: Key) -> float | None:
        store, refusal = self._store, None
        if (node := store.nodes.get(key)) and not node.deleting:
            try:
                if not await finalizers.is_claimed(store.nodes, node):
                    return finalizers.CLAIM_SECONDS
                await departures.record_move(store, node)
            except RefusedError as error:
                refusal = error.problem()

        # Nothing is awaited from here on, so all of it judges the same state.
        self.statuses.withdraw(key)
        node, record, machine = store.nodes.get(key), store.records.nodes[key], self._machine(key)
        node, progress, now = node if node and not node.deleting else None, machine.progress, _now()
        if (session := self._agents.presence.session(key)) and machine.session is None:
            session.abort()  # The host is no longer enrolled as this Node.
        if not machine.session and (enrolling := store.records.nodes.refusals.get(key)):
            refusal = refusal or enrolling.problem()
        plan, retry = None, RETRY_REFUSED if refusal else None
        # A node whose move was refused is still a member of the cluster that its record names.
        name = record.cluster if refusal else None
        if node and not record.leave and (name := name or node.spec.cluster):
            cluster = key.sibling(name)
            plan = self._plans.get(cluster)
            if store.clusters.get(cluster) and not _has_planned(plan, node, record):
                if (stall := self._plans.stalls.get(cluster)) or refusal:
                    facts = self._facts(node, progress, None, refusal, stall)
                    self.statuses.submit(facts, untouched=False)
                return retry  # The plan that includes this Node wakes it.
        target = self._advance(key, node, plan, machine, now)
        if node and (record.leave or not progress.is_quiet(now)):
            facts = self._facts(node, progress, plan, refusal, lacks_view=progress.lacks(target))
            if not _stays_pending(facts):
                self.statuses.submit(facts, untouched=progress.is_untouched_by(target))
        elif not (node or record.leave or progress.command or machine.session):
            del self._machines[key]
        deadline = progress.next_deadline(now)
        waits = (retry, (deadline - _now()).total_seconds() if deadline else None)
        return min((wait for wait in waits if wait is not None), default=None)

    def _advance(
        self, key: Key, node: Node | None, plan: Plan | None, machine: _Machine, now: datetime
    ) -> Target:
        progress, session = machine.progress, machine.session
        record = self._store.records.nodes[key]
        paused = _is_paused(self._store.clusters.get(key.sibling(record.cluster or "")))
        if session and machine.paused != paused:
            machine.paused = paused
            self.loop.spawn(_tell_pause(session, paused))
        if node:
            progress.note_request(node.reconcile_request, now)
        if record.leave:
            target = self._leaving_target(key, record.leave.cluster, paused=paused)
        else:
            target = _member_target(key, plan, session, paused=paused)
        failed = progress.status.failed_attempt
        missing = self._missing.of(key, has_failed=bool(failed and failed.step == DISCOVERY))
        if (command := progress.advance(target, missing, now)) and session:
            self.loop.spawn(self._carry_out(progress, session, command))
        while progress.events:
            event, events = progress.events.pop(0), self._store.events
            if event.reason == "DriftDetected":
                metrics.DRIFTS.labels("operator").inc()
            if node:
                post = events.warning if event.warning else events.normal
                post(node, event.reason, event.message)
        return target

    def _leaving_target(self, key: Key, cluster: str, *, paused: bool) -> Target:
        plan = self._plans.get(key.sibling(cluster))
        waits, spec = awaits_quorum(self._store, key), plan.spec if plan else _DEFAULTS
        if not (waits and plan and not plan.suspended and key.name in plan.desired.members):
            return Target(spec, suspended=paused or waits, leaving=True)
        mesh_id, revision = plan.desired.position.mesh_id, plan.desired.position.revision
        view = plan.desired.views.of(key.name)
        return Target(spec, mesh_id, revision, view, suspended=paused, leaving=True)

    async def _carry_out(self, progress: Progress, session: Session, command: Command) -> None:
        answer: Applied | Inspected | Left | Failure | None = None
        try:
            if command.verb is Verb.APPLY:
                answer = await self._apply(progress, session, command)
            elif command.verb is Verb.INSPECT:
                answer = await session.ask(messages.Inspect, Inspected, self._timeout)
            else:
                answer = await self._leave(session)
        except ProtocolError as error:
            answer = Failure(str(error))
        except TimeoutError:
            answer = Failure(f"the agent did not answer within {self._timeout:g} s")
        except DisconnectedError:
            pass
        except Exception as error:
            answer = Failure(f"the operator failed: {one_line(repr(error), 300)}")
            raise
        finally:
            progress.answered(answer, _now())
            self.loop.wake(session.key)
            if answer and command.verb is Verb.APPLY:
                metrics.APPLIES.labels("success" if progress.holds_a_view else "failure").inc()

    async def _apply(self, progress: Progress, session: Session, command: Command) -> Applied:
        view, (held, held_view) = command.target.view, command.base or (None, None)
        members = len(view.get("members")) if view and not command.base else 0
        async with self._limiter.turn(command.target.mesh_id, members):
            progress.sent(_now())
            patch, position = view.patch_from(held_view) if view else {}, command.target.position
            started = time.monotonic()
            answer = await session.ask(
                lambda n: Apply(n, position, patch, held), Applied, self._timeout
            )
        metrics.APPLY_SECONDS.observe(time.monotonic() - started)
        return answer

    async def _leave(self, session: Session) -> Left | Failure:
        left = await session.ask(messages.Leave, Left, self._timeout)
        if left.error is not None:
            return Failure(left.error)
        key, cluster = session.key, self._store.records.nodes[session.key].cluster
        session.abort()  # The host's key went with its membership. Its next Hello brings a new one.
        try:
            await self._store.records.nodes.update(key, NodeRecord.left)
        except RefusedError as error:
            return Failure(f"the leave could not be recorded: {error}")
        if node := self._store.nodes.get(key):
            self._store.events.normal(node, "Left", f"left {cluster}: {'; '.join(left.verified)}")
        return left

    def _facts(
        self,
        node: Node,
        progress: Progress,
        plan: Plan | None,
        refusal: Problem | None,
        stall: Problem | None = None,
        *,
        lacks_view: bool = False,
    ) -> NodeFacts:
        key, record = node.key, self._store.records.nodes[node.key]
        reachable = self._agents.presence.reachable(key) and record.identity is not None
        asked = progress.apply_requested and reachable and not (plan and plan.suspended)
        return NodeFacts(
            node,
            record,
            plan,
            progress.status,
            reachable,
            drift=progress.drift,
            report=self._agents.report(key),
            awaits_quorum=awaits_quorum(self._store, key),
            stall=stall,
            refusal=refusal,
            unsettled=asked or lacks_view,
            upgrade=upgrade_status.of_node(self._store, self._agents, key, progress.status.agent),
        )


def _stays_pending(facts: NodeFacts) -> bool:
    """A host that is reconnecting has not reported its drift yet, so its Node stays Pending."""
    node, reconnecting = facts.node, facts.reachable and facts.report is None
    current = node.status.observed_generation == node.metadata.generation
    member = facts.plan and not (facts.record.leave or facts.refusal)
    return bool(reconnecting and current and member) and node.status.phase is NodePhase.PENDING


def _member_target(key: Key, plan: Plan | None, session: Session | None, *, paused: bool) -> Target:
    if plan is None:
        return Target(_DEFAULTS)
    desired, member = plan.desired, plan.desired.members.get(key.name)
    keys = (session.report.keys or (session.hello.public_key,)) if session else None
    is_peer = member and not member.via and (keys is None or member.public_key in keys)
    return Target(
        plan.spec,
        desired.position.mesh_id,
        desired.position.revision,
        desired.views.of(key.name) if is_peer else None,
        view_is_exact=not desired.views_moved_on,
        suspended=paused or plan.suspended,
    )


async def _tell_pause(session: Session, paused: bool) -> None:
    with contextlib.suppress(DisconnectedError):
        await session.tell(messages.Pause(paused))


def _is_paused(cluster: NodeCluster | None) -> bool:
    return cluster is not None and cluster.spec.suspend and not cluster.deleting


def _sees_anyone(report: Report) -> bool | None:
    return bool(report.liveness.alive) if report.liveness else None


def _has_planned(plan: Plan | None, node: Node, record: NodeRecord) -> bool:
    name = node.metadata.name
    if plan is None or plan.considered.get(name) != (node.metadata.uid, node.metadata.generation):
        return False
    return record.membership is not None or name in plan.node_problems or plan.suspended
