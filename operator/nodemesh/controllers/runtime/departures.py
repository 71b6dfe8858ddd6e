"""Recording that an object has left its cluster or been deleted. No host is waited for."""

from datetime import UTC, datetime, timedelta

from nodemesh.api.base import LEAVE_FINALIZER, Key, Resource
from nodemesh.api.cluster import DeletionPolicy
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.controllers.runtime.world import World
from nodemesh.planning.core.records import ClusterRecord, NodeRecord, ServiceRecord

# A prune deletes a cluster and its objects in any order. Under Orphan, an object that goes first
# waits this long to learn whether it goes alone.
ORPHAN_GRACE = timedelta(seconds=10)


async def record_move(world: World, node: Node) -> None:
    """End the membership of a Node that names another cluster now, or none."""

    def follow(record: NodeRecord) -> NodeRecord:
        return record if record.cluster == node.spec.cluster else record.leaving()

    if not node.invalid:
        await world.records.nodes.update(node.key, follow)


def _fate(world: World, deleted: Resource, cluster_name: str) -> tuple[bool, float | None]:
    """Whether hosts are to keep what the object stood for, or the seconds until that is known."""
    key = deleted.key.sibling(cluster_name)
    cluster = world.clusters.get(key)
    if cluster is None:
        return world.records.clusters[key].orphaned, None
    if cluster.spec.deletion_policy is not DeletionPolicy.ORPHAN:
        return False, None
    now = datetime.now(UTC)
    wait = ((deleted.metadata.deletion_timestamp or now) + ORPHAN_GRACE - now).total_seconds()
    return cluster.deleting, wait if wait > 0 and not cluster.deleting else None


async def finalize(world: World, node: Node) -> float | None:
    """Let a deleted Node go, or return the seconds after which to try again."""
    if LEAVE_FINALIZER not in node.metadata.finalizers:
        return None
    member = world.records.nodes[node.key].membership
    orphaned, wait = False, None
    if member and member.cluster == node.spec.cluster:
        orphaned, wait = _fate(world, node, member.cluster)
    if wait is None:
        if not orphaned:
            await world.records.nodes.update(node.key, NodeRecord.retiring)
        await world.nodes.set_finalizer(node, present=False)
    return wait


async def finalize_service(world: World, service: NodeService) -> float | None:
    if LEAVE_FINALIZER not in service.metadata.finalizers:
        return None
    orphaned, wait = _fate(world, service, service.spec.cluster)
    if wait is None:
        if not orphaned:
            await world.records.services.update(service.key, lambda _: ServiceRecord())
        await world.services.set_finalizer(service, present=False)
    return wait


async def erase_cluster(world: World, key: Key) -> None:
    """Drop all that is kept for a cluster, but for the leaves that its hosts are owed."""
    records = world.records
    for name in records.services.group(key):
        await records.services.update(key.sibling(name), lambda _: ServiceRecord())
    mesh_id = records.clusters[key].mesh_id
    await records.clusters.update(key, lambda _: ClusterRecord())
    if mesh_id:
        await world.keyrings.discard(mesh_id)
