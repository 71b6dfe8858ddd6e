"""Connects changes in the world to the controllers that must hear of them."""

import asyncio
import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from nodemesh.api.base import LEAVE_FINALIZER, Key, Resource
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.node import Node
from nodemesh.controllers.cluster import issuer
from nodemesh.controllers.cluster.handlers import ClusterController
from nodemesh.controllers.cluster.publisher import Publisher
from nodemesh.controllers.deployments.handlers import DeploymentController
from nodemesh.controllers.node.handlers import NodeController
from nodemesh.controllers.quorum.driver import QuorumDriver
from nodemesh.controllers.requests.handlers import RequestController
from nodemesh.controllers.runtime import departures
from nodemesh.controllers.runtime.world import World
from nodemesh.controllers.services.handlers import ServiceController
from nodemesh.gateway.presence import STARTUP_GRACE
from nodemesh.kube.client import ApiError
from nodemesh.planning.core.desired import Plan, says_nothing_new
from nodemesh.planning.core.records import (
    ClusterRecord,
    DeploymentRecord,
    NodeRecord,
    ServiceRecord,
    TokenRecord,
)
from nodemesh.planning.status.node import REACHABLE
from nodemesh.protocol.report import Report

log = logging.getLogger(__name__)

# A spent token is remembered this long past its end, in case clocks were wrong.
_TOKEN_MEMORY = timedelta(days=1)
_SECRETS_EVERY = 5


def _inputs(resource: Resource | None) -> object:
    """The parts of an object that a plan depends on."""
    if resource is None:
        return None
    meta = resource.metadata
    claimed = LEAVE_FINALIZER in meta.finalizers
    return meta.uid, meta.generation, meta.labels, claimed, meta.annotations


class Manager:
    def __init__(self, world: World, tasks: asyncio.TaskGroup, command_timeout: float) -> None:
        self._world = world
        self._nodes = NodeController(world, tasks, command_timeout)
        self._services = ServiceController(world, tasks)
        self._clusters = ClusterController(
            world, tasks, self._nodes.queue.add, self._nodes.request, self._planned
        )
        self._deployments = DeploymentController(world, tasks)
        self._publisher = Publisher(world, tasks)
        self._quorums = QuorumDriver(world, tasks, self._clusters.replan)
        self._tasks = tasks
        self._requests = RequestController(world, tasks)
        self._inspected: dict[Key, float] = {}

    def start(self) -> None:
        """Begin with the caches and records loaded, so that nothing seems absent."""
        world = self._world
        world.clusters.listeners.append(self._cluster_changed)
        world.nodes.listeners.append(self._node_changed)
        world.requests.listeners.append(lambda key, _old, _new: self._requests.queue.add(key))
        world.records.nodes.listeners.append(self._record_changed)
        world.services.listeners.append(lambda key, _old, _new: self._services.queue.add(key))
        world.records.services.listeners.append(self._service_record_changed)
        world.deployments.listeners.append(self._deployment_changed)
        world.records.deployments.listeners.append(self._flights_changed)
        world.records.clusters.listeners.append(self._cluster_record_changed)
        world.presence.on_report = self._report_changed
        world.presence.on_certify = partial(issuer.certify, world)
        world.presence.on_change = self._presence_changed
        world.presence.on_drift = self._nodes.note_drift
        for key, node in world.nodes.items():
            if node.status.holds(REACHABLE):
                world.presence.expect(key, STARTUP_GRACE)
            self._nodes.queue.add(key)
        for key, _ in world.clusters.items():
            self._clusters.replan(key)
        for key, _ in world.requests.items():
            self._requests.queue.add(key)
        for key, _ in world.services.items():
            self._services.queue.add(key)
        for key, deployment in world.deployments.items():
            self._deployment_changed(key, None, deployment)
        self._tasks.create_task(self._poll_secrets())

    def stop(self) -> None:
        for controller in (
            self._nodes,
            self._clusters,
            self._services,
            self._deployments,
            self._publisher,
            self._requests,
        ):
            controller.queue.close()

    def inspect_if_due(self, key: Key) -> None:
        cluster, now = self._world.clusters.get(key), time.monotonic()
        last = self._inspected.setdefault(key, now)
        if cluster and now - last >= cluster.spec.drift_interval.total_seconds():
            self._inspected[key] = now
            for name in self._world.nodes.group(key):
                self._nodes.inspect(key.sibling(name))

    async def sweep(self, namespaces: Sequence[str | None], interval: float) -> None:
        """The operator-wide repair loop, for what outlives a cluster or escapes a watch."""
        while True:
            await asyncio.sleep(interval)
            try:
                await self._sweep(namespaces)
            except ApiError as error:
                log.warning("periodic repair failed: %s", error)

    async def _poll_secrets(self) -> None:
        while True:
            await asyncio.sleep(_SECRETS_EVERY)
            for key in self._world.secrets.clusters():
                try:
                    if await self._world.secrets.refresh(key):
                        self._clusters.replan(key)
                except ApiError:
                    pass  # What was last read stands.
                except Exception:  # One team's Secret must not stop the others.
                    log.exception("NodeCluster %s: cannot read its services' Secrets", key)

    async def _sweep(self, namespaces: Sequence[str | None]) -> None:
        world, records = self._world, self._world.records
        for key, record in records.nodes.items():
            if record.leave:
                self._nodes.queue.add(key)
        for key, token in records.tokens.items():
            if token.expires and token.expires + _TOKEN_MEMORY < datetime.now(UTC):
                await records.tokens.update(key, lambda _: TokenRecord())
        for key, _ in records.clusters.items():
            unclaimed = records.clusters[key].orphaned and world.clusters.get(key) is None
            if unclaimed and not records.nodes.group(key):
                await departures.erase_cluster(world, key)
        for key in world.plans:
            self._publisher.queue.add(key)
        for cache in world.caches:
            await cache.prune(namespaces)

    def _cluster_changed(self, key: Key, old: NodeCluster | None, new: NodeCluster | None) -> None:
        if new is None:
            self._inspected.pop(key, None)
        if _inputs(old) != _inputs(new):
            self._clusters.replan(key)
        else:
            self._clusters.queue.add(key)

    def _node_changed(self, key: Key, old: Node | None, new: Node | None) -> None:
        self._nodes.queue.add(key)
        replan = _inputs(old) != _inputs(new)
        went = len({node.status.holds(REACHABLE) for node in (old, new) if node}) > 1
        for name in {node.spec.cluster for node in (old, new) if node}:
            self._touch(key, name, replan=replan or (went and self._follows_hosts(key, name)))
        member = self._world.records.nodes[key].membership
        if member and member.traits.ingress:
            for service in self._world.services.group(key.sibling(member.cluster)):
                self._services.queue.add(key.sibling(service))

    def _planned(self, key: Key, previous: Plan | None) -> None:
        plan = self._world.plans.get(key)
        for name in self._world.services.group(key):
            self._services.queue.add(key.sibling(name))
        self._deployments.queue.add(key)
        if plan and plan.state != (previous and previous.state):
            self._publisher.queue.add(key)
        if plan and plan.quorum and not plan.suspended:
            self._quorums.drive(key, plan.quorum)

    def _cluster_record_changed(
        self, key: Key, old: ClusterRecord | None, new: ClusterRecord | None
    ) -> None:
        if old and new and old.quorum != new.quorum:
            self._clusters.replan(key)

    def _deployment_changed(
        self, key: Key, old: HostDeployment | None, new: HostDeployment | None
    ) -> None:
        for name in {found.spec.cluster for found in (old, new) if found}:
            self._deployments.queue.add(key.sibling(name))
            if _inputs(old) != _inputs(new):
                self._touch(key, name, replan=True)

    def _flights_changed(
        self, key: Key, old: DeploymentRecord | None, new: DeploymentRecord | None
    ) -> None:
        for name in {record.cluster for record in (old, new) if record}:
            self._touch(key, name, replan=self._follows_hosts(key, name))

    def _service_record_changed(
        self, key: Key, old: ServiceRecord | None, new: ServiceRecord | None
    ) -> None:
        for name in {record.cluster for record in (old, new) if record}:
            self._touch(key, name, replan=True)

    def _report_changed(self, key: Key, old: Report, new: Report) -> None:
        cluster = self._world.records.nodes[key].cluster
        self._nodes.queue.add(key)
        if sees := (old.liveness and bool(old.liveness.alive)) != (
            new.liveness and bool(new.liveness.alive)
        ):
            self._nodes.lookout.peer_changed(key)
        if (
            sees
            or (new.quorum and old.liveness != new.liveness)
            or (old.instances, old.quorum) != (new.instances, new.quorum)
        ):
            self._touch(key, cluster, replan=self._follows_hosts(key, cluster))
        if set(old.held_ports) - set(new.held_ports):
            self._nodes.retry(key)
        if (old.keys, old.addresses) != (new.keys, new.addresses):
            self._touch(key, cluster, replan=True)
        if cluster and (sees or old.jobs != new.jobs or bool(old.liveness) != bool(new.liveness)):
            self._deployments.queue.add(key.sibling(cluster))

    def _follows_hosts(self, node: Key, cluster: str | None) -> bool:
        """Whether the cluster's plan depends on which hosts are connected."""
        plan = self._world.plans.get(node.sibling(cluster or ""))
        return plan is None or bool(
            plan.schedules or plan.spec.quorum or plan.spec.network.key_rotation
        )

    def _record_changed(self, key: Key, old: NodeRecord | None, new: NodeRecord | None) -> None:
        self._nodes.queue.add(key)
        node = self._world.nodes.get(key)
        for name in {record.cluster for record in (old, new) if record}:
            self._touch(key, name, replan=True)
        if node:
            self._touch(key, node.spec.cluster, replan=True)

    def _presence_changed(self, key: Key) -> None:
        world = self._world
        self._nodes.queue.add(key)
        self._nodes.lookout.peer_changed(key)
        if cluster := world.records.nodes[key].cluster:
            self._deployments.queue.add(key.sibling(cluster))
            self._touch(key, cluster, replan=self._follows_hosts(key, cluster))
        if node := world.nodes.get(key):
            session, member = world.session(key), world.records.nodes[key].membership
            plan = world.plans.get(key.sibling(node.spec.cluster or ""))
            news = session is not None and not (
                plan
                and member
                and says_nothing_new(session.hello, node, member, plan.desired.position)
            )
            self._touch(key, node.spec.cluster, replan=news)

    def _touch(self, node: Key, cluster: str | None, *, replan: bool) -> None:
        if cluster and self._world.clusters.get(key := node.sibling(cluster)):
            (self._clusters.replan if replan else self._clusters.queue.add)(key)
