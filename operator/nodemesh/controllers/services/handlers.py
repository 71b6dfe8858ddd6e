"""Reconciles a NodeService: records its spec for its cluster's plan, and writes its status."""

import asyncio
from datetime import UTC, datetime

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.service import RESTART_ANNOTATION, NodeService
from nodemesh.controllers.runtime import departures
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.services.scheduling import version_of
from nodemesh.planning.services.status import describe_service, unplanned

_REST = 0.1


def with_spec(record: ServiceRecord, service: NodeService) -> ServiceRecord:
    version = version_of(service.spec, service.metadata.annotations.get(RESTART_ANNOTATION))
    if record.cluster != service.spec.cluster:
        now = datetime.now(UTC)
        record = ServiceRecord(
            service.spec.cluster, (service.metadata.creation_timestamp or now, now)
        )
    versions = record.versions | {version: service.spec.document()}
    return replace(record, version=version, versions=versions)


class ServiceController:
    def __init__(self, world: World, tasks: asyncio.TaskGroup) -> None:
        self.queue = WorkQueue("NodeService", self._reconcile, tasks, lambda _: _REST)
        self._world = world

    async def _reconcile(self, key: Key) -> float | None:
        world = self._world
        service = world.services.get(key)
        if service is None:
            return None
        cluster_key = key.sibling(service.spec.cluster)
        if service.deleting:
            return await departures.finalize_service(world, service)
        await world.services.set_finalizer(service, present=True)
        cluster = world.clusters.get(cluster_key)
        if cluster and not cluster.deleting and not service.invalid:
            await world.records.services.update(key, lambda record: with_spec(record, service))
        if (latest := world.services.get(key)) and not latest.deleting:
            plan = world.plans.get(cluster_key)
            if cluster is None or (plan and (latest.invalid or _has_planned(plan, latest))):
                await self._publish(latest, plan)
            elif stall := world.stalls.get(cluster_key):
                status = unplanned(latest, stall, datetime.now(UTC))
                await world.services.write_status(latest, status)
        return None

    async def _publish(self, service: NodeService, plan: Plan | None) -> None:
        world, key = self._world, service.key
        schedule = plan.schedules.get(key.name) if plan else None
        nodes = {p.node for p in schedule.record.instances.values()} if schedule else set()
        reports = {n: s.report for n in nodes if (s := world.session(key.sibling(n)))}
        reachable = {node for node in nodes if world.presence.reachable(key.sibling(node))}
        unapplied = self._lagging_ingress(service, plan) if plan and service.spec.ingress else None
        status = describe_service(service, plan, reports, reachable, unapplied, datetime.now(UTC))
        await world.services.write_status(service, status)

    def _lagging_ingress(self, service: NodeService, plan: Plan) -> str | None:
        """Once a generation has been served, other services' revisions do not unsettle it."""
        status = service.status
        if status.holds("Ready") and status.observed_generation == service.metadata.generation:
            return None
        world, revision = self._world, plan.desired.position.revision
        names = [name for name, member in plan.desired.mesh.members.items() if member.ingress]
        nodes = [node for name in names if (node := world.nodes.get(service.key.sibling(name)))]
        serving = [n for n in nodes if not n.spec.maintenance and world.presence.reachable(n.key)]
        lagging = (n.metadata.name for n in serving if n.status.applied_revision != revision)
        return next(lagging if serving else iter(names), None)


def _has_planned(plan: Plan, service: NodeService) -> bool:
    schedule = plan.schedules.get(service.metadata.name)
    return schedule is not None and with_spec(schedule.record, service) == schedule.record
