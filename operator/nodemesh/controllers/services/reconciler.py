"""Reconciles a NodeService: records its spec for its cluster's plan, and writes its status."""

from datetime import UTC, datetime

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.service import RESTART_ANNOTATION, NodeService
from nodemesh.controllers.runtime import finalizers
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.services.scheduling import version_of
from nodemesh.planning.services.status import describe_service, unplanned

_PAUSE = 0.1


def with_spec(record: ServiceRecord, service: NodeService) -> ServiceRecord:
    version = version_of(service.spec, service.metadata.annotations.get(RESTART_ANNOTATION))
    if record.cluster != service.spec.cluster:
        now = datetime.now(UTC)
        record = ServiceRecord(
            service.spec.cluster, (service.metadata.creation_timestamp or now, now)
        )
    versions = record.versions | {version: service.spec.document()}
    return replace(record, version=version, versions=versions)


class ServiceReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans) -> None:
        self.loop = ReconcileLoop("NodeService", self._reconcile, store.services, lambda _: _PAUSE)
        self._store, self._agents, self._plans = store, agents, plans
        store.services.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        store.nodes.listeners.append(lambda key, _old, _new: self._node_changed(key))
        plans.listeners.append(lambda key, _old, _new: self._wake_all(key))

    def _wake_all(self, cluster: Key) -> None:
        for name in self._store.services.group(cluster):
            self.loop.wake(cluster.sibling(name))

    def _node_changed(self, key: Key) -> None:
        member = self._store.records.nodes[key].membership
        if member and member.traits.ingress:
            self._wake_all(key.sibling(member.cluster))

    async def _reconcile(self, key: Key) -> float | None:
        store = self._store
        service = store.services.get(key)
        if service is None or service.deleting:
            return None
        if not await finalizers.is_claimed(store.services, service):
            return finalizers.CLAIM_SECONDS
        cluster_key = key.sibling(service.spec.cluster)
        cluster = store.clusters.get(cluster_key)
        if cluster and not cluster.deleting and not service.invalid:
            await store.records.services.update(key, lambda record: with_spec(record, service))
        if (latest := store.services.get(key)) and not latest.deleting:
            plan = self._plans.get(cluster_key)
            if cluster is None or (plan and (latest.invalid or _has_planned(plan, latest))):
                await self._publish(latest, plan)
            elif stall := self._plans.stalls.get(cluster_key):
                status = unplanned(latest, stall, datetime.now(UTC))
                await store.services.write_status(latest, status)
        return None

    async def _publish(self, service: NodeService, plan: Plan | None) -> None:
        store, key = self._store, service.key
        schedule = plan.schedules.get(key.name) if plan else None
        nodes = {p.node for p in schedule.record.instances.values()} if schedule else set()
        reports = {n: s.report for n in nodes if (s := self._agents.session(key.sibling(n)))}
        reachable = {node for node in nodes if self._agents.presence.reachable(key.sibling(node))}
        unapplied = self._lagging_ingress(service, plan) if plan and service.spec.ingress else None
        status = describe_service(service, plan, reports, reachable, unapplied, datetime.now(UTC))
        await store.services.write_status(service, status)

    def _lagging_ingress(self, service: NodeService, plan: Plan) -> str | None:
        """Once a generation has been served, other services' revisions do not unsettle it."""
        status = service.status
        if status.holds("Ready") and status.observed_generation == service.metadata.generation:
            return None
        store, revision = self._store, plan.desired.position.revision
        names = [name for name, member in plan.desired.members.items() if member.ingress]
        nodes = [node for name in names if (node := store.nodes.get(service.key.sibling(name)))]
        serving = [
            n for n in nodes if not n.spec.maintenance and self._agents.presence.reachable(n.key)
        ]
        lagging = (n.metadata.name for n in serving if n.status.applied_revision != revision)
        return next(lagging if serving else iter(names), None)


def _has_planned(plan: Plan, service: NodeService) -> bool:
    schedule = plan.schedules.get(service.metadata.name)
    return schedule is not None and with_spec(schedule.record, service) == schedule.record
