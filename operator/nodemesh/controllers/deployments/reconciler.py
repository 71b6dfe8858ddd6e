"""Reconciles all of a cluster's HostDeployments at once. A host is recorded before it is told."""

import contextlib
from datetime import UTC, datetime
from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.deployment import HostDeployment
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.planning.core import references
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.membership import recorded_members
from nodemesh.planning.core.records import DeploymentRecord
from nodemesh.planning.deployments import dispatch
from nodemesh.planning.deployments.dispatch import Dispatcher, Hosts, Situation
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.deployments import Order
from nodemesh.protocol.messages import Deploy, Done
from nodemesh.protocol.report import Report

_PAUSE = 0.1
_WHILE_IN_FLIGHT = 5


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
        store.deployments.listeners.append(self._deployment_changed)
        plans.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        agents.presence.listeners.append(self._agent_changed)

    def _deployment_changed(
        self, key: Key, old: HostDeployment | None, new: HostDeployment | None
    ) -> None:
        for cluster in self._store.deployments.groups_of(key, old, new):
            self.loop.wake(cluster)

    def _agent_changed(self, key: Key, old: Report | None, new: Report | None) -> None:
        cluster = self._store.records.nodes[key].cluster
        if cluster and not (old and new and (old.jobs, old.liveness) == (new.jobs, new.liveness)):
            self.loop.wake(key.sibling(cluster))

    async def _reconcile(self, key: Key) -> float | None:
        store, now = self._store, datetime.now(UTC)
        objects, stored = store.deployments.group(key), store.records.deployments.group(key)
        plan = self._plans.get(key)
        if not (objects or stored) or (plan is None and store.clusters.get(key)):
            return None
        mesh_id = plan.desired.position.mesh_id if plan else ""
        members = recorded_members(store.records.nodes.group(key), mesh_id)
        hosts = self._agents.hosts(key, members)
        problems = {name: _problem(found, plan) for name, found in objects.items()}
        specs = {name: found.spec for name, found in objects.items() if not found.invalid}
        records = {}
        for name in objects.keys() | stored.keys():
            record = stored.get(name, DeploymentRecord(key.name))
            revision = specs[name].revision if name in specs else None
            records[name] = dispatch.absorb(name, record, revision, hosts, now)

        verdict = plan.quorum if plan else None
        seats = store.records.clusters[key].quorum.seats if verdict else {}
        voters = {name for name, seat in seats.items() if not seat.learner}
        # While membership is changing, no voter can be spared.
        healthy = verdict.healthy if verdict and not verdict.step else frozenset()
        dispatcher = Dispatcher(specs, records, Situation(hosts, voters, healthy))
        for name in sorted(specs):
            if plan and not plan.suspended and not problems[name]:
                dispatcher.start_hosts(name, now)
        for name, record in dispatcher.records.items():
            keep = (name in objects and plan) or record.in_progress
            stays = record if keep else DeploymentRecord()
            await store.records.deployments.put(key.sibling(name), stays)
        for name, spec in specs.items():
            self._send(key, dispatch.order_for(name, spec), dispatcher.records[name], hosts)
        for name, found in objects.items():
            record, held_back = dispatcher.records[name], dispatcher.held_back.get(name)
            unknown = plan.unknown_nodes(found.spec) if plan and not found.invalid else None
            status = dispatch.describe_deployment(
                found, record, hosts, problems[name], held_back, now, unknown_nodes=unknown
            )
            await store.deployments.write_status(found, status)
        return _WHILE_IN_FLIGHT if any(r.in_progress for r in dispatcher.records.values()) else None

    def _send(self, cluster: Key, order: Order, record: DeploymentRecord, hosts: Hosts) -> None:
        """An agent takes an order on once, so repeating one is harmless."""

        async def send(node: str) -> None:
            with contextlib.suppress(NodemeshError):
                await self._agents.ask(cluster.sibling(node), partial(Deploy, order=order), Done)

        for node, host_run in record.in_progress.items():
            report = hosts[node].report
            job = report.jobs.get(order.name) if report else None
            if (
                report
                and host_run.revision == order.revision
                and not (job and job.revision == order.revision)
            ):
                self.loop.spawn(send(node))
