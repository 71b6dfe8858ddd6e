"""Reconciles all of a cluster's HostDeployments at once. A host is recorded before it is told."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.deployment import HostDeployment, HostDeploymentSpec
from nodemesh.controllers.disruption.budgets import Budgets
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.orders import Orders
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core import references
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import DeploymentRecord
from nodemesh.planning.core.windows import Windows, windows_of
from nodemesh.planning.deployments import dispatch
from nodemesh.planning.deployments.dispatch import Dispatcher, Standing
from nodemesh.planning.disruption.budget import Budget
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.deployments import Order
from nodemesh.protocol.messages import Deploy
from nodemesh.protocol.report import Report

_PAUSE = 0.1
_WHILE_PREPARING, _WHILE_UNFINISHED = 0.5, 5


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


@dataclass
class _Round:
    """What one round has seen and decided. Each dictionary is by deployment."""

    plan: Plan | None
    objects: dict[str, HostDeployment]
    hosts: Hosts
    now: datetime
    problems: dict[str, Problem | None] = field(default_factory=dict)
    observed: dict[str, DeploymentRecord] = field(default_factory=dict)
    records: dict[str, DeploymentRecord] = field(default_factory=dict)  # With the hosts to start.
    standings: dict[str, Standing] = field(default_factory=dict)

    @cached_property
    def specs(self) -> dict[str, HostDeploymentSpec]:
        return {name: found.spec for name, found in self.objects.items() if not found.invalid}


class DeploymentReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans, budgets: Budgets) -> None:
        self.loop = ReconcileLoop("HostDeployment", self._reconcile, pause=lambda _: _PAUSE)
        self._store, self._agents, self._plans, self._budgets = store, agents, plans, budgets
        self._orders: dict[Key, dict[str, Orders]] = {}  # By cluster and deployment.
        # Likewise: why its record was refused, and until when it takes no host.
        self._unrecorded: dict[Key, dict[str, tuple[Problem, datetime]]] = {}
        for index in (store.records.clusters, store.records.disruptions, plans):
            index.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        store.deployments.listeners.append(self._deployment_changed)
        agents.presence.listeners.append(self._agent_changed)

    def _deployment_changed(self, key: Key, *versions: HostDeployment | None) -> None:
        for cluster in self._store.deployments.groups_of(key, *versions):
            self.loop.wake(cluster)

    def _agent_changed(self, key: Key, old: Report | None, new: Report | None) -> None:
        cluster = self._store.records.nodes[key].cluster
        if cluster and not (old and new and (old.jobs, old.liveness) == (new.jobs, new.liveness)):
            self.loop.wake(key.sibling(cluster))

    async def _reconcile(self, key: Key) -> float | None:
        store, earlier = self._store, self._orders.pop(key, {})
        names = {*store.deployments.group(key), *store.records.deployments.group(key)}
        names |= dispatch.holding_hosts(store.records.disruptions[key])
        if not names or (self._plans.get(key) is None and store.clusters.get(key)):
            return None
        self._orders[key] = {n: earlier.get(n) or self._new_orders(key, n) for n in sorted(names)}
        try:
            async with self._budgets.open(key) as budget:
                this = self._decide(key, budget)
        except RefusedError as error:
            for name in this.records:
                self._refuse(key, name, this, error)
        await self._carry_out(key, this)
        await self._write_statuses(key, this)
        return self._next_round(key, this)

    def _decide(self, key: Key, budget: Budget) -> _Round:
        store, orders, now = self._store, self._orders[key], datetime.now(UTC)
        cluster, plan, hosts = store.clusters.get(key), self._plans.get(key), budget.fleet.hosts
        objects = {n: found for n, found in store.deployments.group(key).items() if n in orders}
        windows = windows_of(cluster, now) if cluster else Windows()
        this = _Round(plan, objects, hosts, now)
        refusals = self._recent_refusals(key, now)
        this.problems = {
            n: _problem(found, plan) or refusals.get(n) for n, found in objects.items()
        }
        for name in orders:
            record = store.records.deployments.get(key.sibling(name)) or DeploymentRecord(key.name)
            spec = this.specs.get(name)
            revision, sending = spec.revision if spec else None, orders[name].sending
            this.observed[name] = dispatch.update_record(
                name, record, revision, hosts, now, sending
            )
            orders[name].keep_refusals(revision, partial(_needs_order, name, spec, hosts))
        dispatcher = Dispatcher(this.specs, this.observed, budget, windows)
        for name in orders:
            paused = plan is None or plan.suspended or bool(this.problems.get(name))
            backing_off = orders[name].backing_off(now).keys()
            this.standings[name] = dispatcher.start_hosts(name, now, backing_off, paused=paused)
        this.records = dispatcher.records
        return this

    def _refuse(self, key: Key, name: str, this: _Round, error: RefusedError) -> None:
        """It starts no host, and for a while takes none that other deployments could use."""
        this.records[name] = this.observed[name]
        this.problems[name] = this.problems.get(name) or error.problem()
        retry_at = this.now + timedelta(seconds=RETRY_REFUSED)
        self._unrecorded.setdefault(key, {})[name] = error.problem(), retry_at

    def _recent_refusals(self, key: Key, now: datetime) -> dict[str, Problem]:
        recent = {n: last for n, last in self._unrecorded.pop(key, {}).items() if now < last[1]}
        self._unrecorded |= {key: recent} if recent else {}
        return {name: problem for name, (problem, _) in recent.items()}

    async def _carry_out(self, key: Key, this: _Round) -> None:
        for name, record in list(this.records.items()):
            keep = (name in this.objects and this.plan) or record.in_progress
            try:
                await self._store.records.deployments.put(
                    key.sibling(name), record if keep else DeploymentRecord()
                )
            except RefusedError as error:
                self._refuse(key, name, this, error)
            if spec := this.specs.get(name):
                order = dispatch.order_for(name, spec)
                _send_orders(order, this.records[name], this.hosts, self._orders[key][name])

    async def _write_statuses(self, key: Key, this: _Round) -> None:
        writes = []
        for name, found in this.objects.items():
            valid = name in this.specs
            status = dispatch.describe_deployment(
                found,
                this.records[name],
                this.hosts,
                this.problems[name],
                this.standings[name],
                this.now,
                unknown_nodes=this.plan.unknown_nodes(found.spec) if this.plan and valid else None,
                refusals=self._orders[key][name].causes,
            )
            writes.append(self._store.deployments.write_status(found, status))
        # One status that is refused does not keep the others from being written.
        for failure in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise failure

    def _next_round(self, key: Key, this: _Round) -> float | None:
        orders, standings = self._orders[key].values(), this.standings.values()
        waits = [wait for each in orders for wait in each.backing_off(this.now).values()]
        if self._unrecorded.get(key):
            waits.append(RETRY_REFUSED)
        if any(entry.preparing for entry in self._store.records.disruptions[key].hosts.values()):
            waits.append(_WHILE_PREPARING)
        if any(standing.recovering or standing.waiting for standing in standings):
            waits.append(_WHILE_UNFINISHED)
        if any(record.in_progress for record in this.records.values()):
            waits.append(_WHILE_UNFINISHED)
        return min(waits, default=None)

    def _new_orders(self, cluster: Key, name: str) -> Orders:
        async def release(node: str) -> None:
            def without_node(record: DeploymentRecord) -> DeploymentRecord:
                others = {other: run for other, run in record.in_progress.items() if other != node}
                return replace(record, in_progress=others)

            await self._store.records.deployments.update(cluster.sibling(name), without_node)

        return Orders(self._agents, self.loop, cluster, release)
