"""Reconciles all of a cluster's HostDeployments at once. A host is recorded before it is told."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.deployment import HostDeployment, HostDeploymentSpec
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.gateway.session import CommandRefusedError
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core import references
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import DeploymentRecord
from nodemesh.planning.core.refusals import Refusal, refused
from nodemesh.planning.deployments import dispatch
from nodemesh.planning.deployments.dispatch import Dispatcher, QuorumHealth
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.deployments import Order
from nodemesh.protocol.messages import Deploy, Done
from nodemesh.protocol.report import Report

_PAUSE = 0.1
_WHILE_UNFINISHED = 5
_REPORT_DELAY = 1  # How long an agent's report may trail its answer.


@dataclass
class _Attempts:
    """One deployment's. After a restart of the operator, everything is simply tried again."""

    sending: set[str] = field(default_factory=set)
    hosts_refused: dict[str, Refusal] = field(default_factory=dict)

    def keep_refusals(self, name: str, spec: HostDeploymentSpec | None, hosts: Hosts) -> None:
        """Forget those of another revision, and of hosts that need the order no more."""
        chosen = set(dispatch.selected(spec, hosts)) if spec and self.hosts_refused else set()
        self.hosts_refused = {
            node: refusal
            for node, refusal in self.hosts_refused.items()
            if spec and node in chosen and refusal.what == spec.revision
            if not dispatch.job_of(hosts[node], name, spec.revision)
        }

    def backing_off(self, now: datetime) -> set[str]:
        return {node for node, refusal in self.hosts_refused.items() if now < refusal.retry_at}


def _problem(deployment: HostDeployment, plan: Plan | None) -> Problem | None:
    if deployment.invalid:
        return Problem("InvalidSpec", deployment.invalid)
    if plan is None:
        message = f"there is no NodeCluster {deployment.spec.cluster} in this namespace"
        return Problem("ClusterNotFound", message, lasting=False)
    return references.as_problem(references.to_groups(deployment.spec, plan.spec))


class DeploymentReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans) -> None:
        self.loop = ReconcileLoop("HostDeployment", self._reconcile, pause=lambda _: _PAUSE)
        self._store, self._agents, self._plans = store, agents, plans
        self._attempts: dict[Key, dict[str, _Attempts]] = {}  # By cluster and deployment.
        store.records.clusters.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        store.deployments.listeners.append(self._deployment_changed)
        plans.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        agents.presence.listeners.append(self._agent_changed)

    def _deployment_changed(self, key: Key, *versions: HostDeployment | None) -> None:
        for cluster in self._store.deployments.groups_of(key, *versions):
            self.loop.wake(cluster)

    def _agent_changed(self, key: Key, old: Report | None, new: Report | None) -> None:
        cluster = self._store.records.nodes[key].cluster
        if cluster and not (old and new and (old.jobs, old.liveness) == (new.jobs, new.liveness)):
            self.loop.wake(key.sibling(cluster))

    async def _reconcile(self, key: Key) -> float | None:
        store, now = self._store, datetime.now(UTC)
        objects, stored = store.deployments.group(key), store.records.deployments.group(key)
        plan, names = self._plans.get(key), sorted(objects.keys() | stored.keys())
        earlier = self._attempts.pop(key, {})
        if not names or (plan is None and store.clusters.get(key)):
            return None
        attempts = self._attempts[key] = {name: earlier.get(name) or _Attempts() for name in names}
        hosts = self._agents.hosts(key, store.members(key) if plan else {})
        problems = {name: _problem(found, plan) for name, found in objects.items()}
        specs = {name: found.spec for name, found in objects.items() if not found.invalid}
        records = {}
        for name in names:
            record = stored.get(name, DeploymentRecord(key.name))
            revision = specs[name].revision if name in specs else None
            sending = attempts[name].sending
            records[name] = dispatch.update_record(name, record, revision, hosts, now, sending)
            attempts[name].keep_refusals(name, specs.get(name), hosts)

        waits: list[float] = []
        dispatcher = Dispatcher(specs, records, hosts, self._quorum_health(key, plan, now))
        for name in names:
            if name in specs and plan and not plan.suspended and not problems[name]:
                dispatcher.start_hosts(name, now, attempts[name].backing_off(now))
            record = dispatcher.records[name]
            keep = (name in objects and plan) or record.in_progress
            try:
                await store.records.deployments.put(
                    key.sibling(name), record if keep else DeploymentRecord()
                )
            except RefusedError as error:
                dispatcher.records[name] = records[name]  # Its new hosts are free for the others.
                problems[name] = problems.get(name) or error.problem()
                waits.append(RETRY_REFUSED)
            if name in specs:
                order = dispatch.order_for(name, specs[name])
                self._send_orders(key, order, dispatcher.records[name], hosts, attempts[name])

        statuses = {
            name: dispatch.describe_deployment(
                found,
                dispatcher.records[name],
                hosts,
                problems[name],
                dispatcher.held_back.get(name),
                now,
                unknown_nodes=plan.unknown_nodes(found.spec) if plan and name in specs else None,
                refusals=[refusal.cause for refusal in attempts[name].hosts_refused.values()],
            )
            for name, found in objects.items()
        }
        writes = (store.deployments.write_status(objects[n], s) for n, s in statuses.items())
        # One status that is refused does not keep the others from being written.
        for failure in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise failure
        retries = (r.retry_at for each in attempts.values() for r in each.hosts_refused.values())
        waits += [(retry - now).total_seconds() for retry in retries if retry > now]
        if dispatcher.held_back or any(r.in_progress for r in dispatcher.records.values()):
            waits.append(_WHILE_UNFINISHED)
        return min(waits, default=None)

    def _quorum_health(self, key: Key, plan: Plan | None, now: datetime) -> QuorumHealth:
        if plan is None or plan.quorum is None:
            return QuorumHealth()
        record = self._store.records.clusters[key]
        learners = {name for name, member in record.quorum.members.items() if member.learner}
        # A cluster that cannot be planned keeps its last plan, which says nothing of today.
        healthy = frozenset() if key in self._plans.stalls else plan.quorum.healthy
        changing = record.quorum_step_until is not None and now < record.quorum_step_until
        return QuorumHealth(record.quorum.members.keys() - learners, learners, healthy, changing)

    def _send_orders(
        self,
        cluster: Key,
        order: Order,
        record: DeploymentRecord,
        hosts: Hosts,
        attempts: _Attempts,
    ) -> None:
        """An agent takes an order on once, so repeating one is harmless."""
        passed_over = attempts.sending | attempts.backing_off(datetime.now(UTC))
        for node, host_run in record.in_progress.items():
            due = host_run.revision == order.revision and node not in passed_over
            if (
                due
                and hosts[node].report
                and not dispatch.job_of(hosts[node], order.name, order.revision)
            ):
                attempts.sending.add(node)
                self.loop.spawn(self._send(cluster, node, order, attempts))

    async def _send(self, cluster: Key, node: str, order: Order, attempts: _Attempts) -> None:
        def without_node(record: DeploymentRecord) -> DeploymentRecord:
            others = {name: run for name, run in record.in_progress.items() if name != node}
            return replace(record, in_progress=others)

        try:
            await self._agents.ask(cluster.sibling(node), partial(Deploy, order=order), Done)
            attempts.hosts_refused.pop(node, None)
            await asyncio.sleep(_REPORT_DELAY)
        except NodemeshError as error:
            previous, now = attempts.hosts_refused.get(node), datetime.now(UTC)
            attempts.hosts_refused[node] = refused(previous, order.revision, str(error), now)
            if isinstance(error, CommandRefusedError):  # Nothing runs there, so its slot is free.
                async with self.loop.lock(cluster):
                    key = cluster.sibling(order.name)
                    await self._store.records.deployments.update(key, without_node)
        finally:
            attempts.sending.discard(node)
            self.loop.wake(cluster)
