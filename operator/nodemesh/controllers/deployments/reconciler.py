"""Reconciles all of a cluster's HostDeployments at once. A host is recorded before it is told."""

import asyncio
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.deployment import HostDeployment, HostDeploymentSpec
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.orders import Orders
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core import references
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import DeploymentRecord
from nodemesh.planning.deployments import dispatch
from nodemesh.planning.deployments.dispatch import Dispatcher, QuorumHealth
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.deployments import Order
from nodemesh.protocol.messages import Deploy
from nodemesh.protocol.report import Report

_PAUSE = 0.1
_WHILE_UNFINISHED = 5


def _problem(deployment: HostDeployment, plan: Plan | None) -> Problem | None:
    if deployment.invalid:
        return Problem("InvalidSpec", deployment.invalid)
    if plan is None:
        message = f"there is no NodeCluster {deployment.spec.cluster} in this namespace"
        return Problem("ClusterNotFound", message, lasting=False)
    return references.as_problem(references.to_groups(deployment.spec, plan.spec))


def _needs_order(name: str, spec: HostDeploymentSpec | None, hosts: Hosts, node: str) -> bool:
    if spec is None or node not in hosts or dispatch.job_of(hosts[node], name, spec.revision):
        return False
    return bool(dispatch.selected(spec, {node: hosts[node]}))


def _send_orders(order: Order, record: DeploymentRecord, hosts: Hosts, orders: Orders) -> None:
    for node, run in record.in_progress.items():
        told = dispatch.job_of(hosts[node], order.name, order.revision)
        if run.revision == order.revision and hosts[node].report and not told:
            orders.send(node, order.revision, partial(Deploy, order=order))


class DeploymentReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans) -> None:
        self.loop = ReconcileLoop("HostDeployment", self._reconcile, pause=lambda _: _PAUSE)
        self._store, self._agents, self._plans = store, agents, plans
        self._orders: dict[Key, dict[str, Orders]] = {}  # By cluster and deployment.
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
        earlier = self._orders.pop(key, {})
        if not names or (plan is None and store.clusters.get(key)):
            return None
        orders = self._orders[key] = {n: earlier.get(n) or self._new_orders(key, n) for n in names}
        hosts = self._agents.hosts(key, store.members(key) if plan else {})
        problems = {name: _problem(found, plan) for name, found in objects.items()}
        specs = {name: found.spec for name, found in objects.items() if not found.invalid}
        records = {}
        for name in names:
            record = stored.get(name, DeploymentRecord(key.name))
            revision = specs[name].revision if name in specs else None
            sending = orders[name].sending
            records[name] = dispatch.update_record(name, record, revision, hosts, now, sending)
            orders[name].keep_refusals(
                revision, partial(_needs_order, name, specs.get(name), hosts)
            )

        waits: list[float] = []
        dispatcher = Dispatcher(specs, records, hosts, self._quorum_health(key, plan, now))
        for name in names:
            if name in specs and plan and not plan.suspended and not problems[name]:
                dispatcher.start_hosts(name, now, orders[name].backing_off(now).keys())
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
                _send_orders(order, dispatcher.records[name], hosts, orders[name])

        statuses = {
            name: dispatch.describe_deployment(
                found,
                dispatcher.records[name],
                hosts,
                problems[name],
                dispatcher.held_back.get(name),
                now,
                unknown_nodes=plan.unknown_nodes(found.spec) if plan and name in specs else None,
                refusals=orders[name].causes,
            )
            for name, found in objects.items()
        }
        writes = (store.deployments.write_status(objects[n], s) for n, s in statuses.items())
        # One status that is refused does not keep the others from being written.
        for failure in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise failure
        waits += [wait for each in orders.values() for wait in each.backing_off(now).values()]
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

    def _new_orders(self, cluster: Key, name: str) -> Orders:
        async def release(node: str) -> None:
            def without_node(record: DeploymentRecord) -> DeploymentRecord:
                others = {other: run for other, run in record.in_progress.items() if other != node}
                return replace(record, in_progress=others)

            await self._store.records.deployments.update(cluster.sibling(name), without_node)

        return Orders(self._agents, self.loop, cluster, release)
