"""Reconciles all of a cluster's HostDeployments at once. A host is recorded before it is told."""

import asyncio
import contextlib
from datetime import UTC, datetime
from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.deployment import HostDeployment
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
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

_REST = 0.1
_WHILE_IN_FLIGHT = 5


def _problem(deployment: HostDeployment, plan: Plan | None) -> Problem | None:
    if deployment.invalid:
        return Problem("InvalidSpec", deployment.invalid)
    if plan is None:
        message = f"there is no NodeCluster {deployment.spec.cluster} in this namespace"
        return Problem("ClusterNotFound", message, lasting=False)
    return references.as_problem(references.to_groups(deployment.spec, plan.spec))


class DeploymentController:
    def __init__(self, world: World, tasks: asyncio.TaskGroup) -> None:
        self.queue = WorkQueue("HostDeployment", self._reconcile, tasks, lambda _: _REST)
        self._world = world
        self._tasks = tasks

    async def _reconcile(self, key: Key) -> float | None:
        world, now = self._world, datetime.now(UTC)
        objects, stored = world.deployments.group(key), world.records.deployments.group(key)
        plan = world.plans.get(key)
        if not (objects or stored) or (plan is None and world.clusters.get(key)):
            return None
        mesh_id = plan.desired.position.mesh_id if plan else ""
        members = recorded_members(world.records.nodes.group(key), mesh_id)
        hosts = world.hosts(key, members)
        problems = {name: _problem(found, plan) for name, found in objects.items()}
        specs = {name: found.spec for name, found in objects.items() if not found.invalid}
        records = {}
        for name in objects.keys() | stored.keys():
            record = stored.get(name, DeploymentRecord(key.name))
            revision = specs[name].revision if name in specs else None
            records[name] = dispatch.absorb(name, record, revision, hosts, now)

        verdict = plan.quorum if plan else None
        seats = world.records.clusters[key].quorum.seats if verdict else {}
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
            await world.records.deployments.put(key.sibling(name), stays)
        for name, spec in specs.items():
            self._send(key, dispatch.order_for(name, spec), dispatcher.records[name], hosts)
        for name, found in objects.items():
            record, held_back = dispatcher.records[name], dispatcher.held_back.get(name)
            unknown = plan.unknown_nodes(found.spec) if plan and not found.invalid else None
            status = dispatch.describe_deployment(
                found, record, hosts, problems[name], held_back, now, unknown_nodes=unknown
            )
            await world.deployments.write_status(found, status)
        return _WHILE_IN_FLIGHT if any(r.in_progress for r in dispatcher.records.values()) else None

    def _send(self, cluster: Key, order: Order, record: DeploymentRecord, hosts: Hosts) -> None:
        """An agent takes an order on once, so repeating one is harmless."""

        async def send(node: str) -> None:
            with contextlib.suppress(NodemeshError):
                await self._world.ask(cluster.sibling(node), partial(Deploy, order=order), Done)

        for node, host_run in record.in_progress.items():
            report = hosts[node].report
            job = report.jobs.get(order.name) if report else None
            if (
                report
                and host_run.revision == order.revision
                and not (job and job.revision == order.revision)
            ):
                self._tasks.create_task(send(node))
