"""Finds the records that were lost while the operator was stopped, or cannot be read."""

from collections import defaultdict
from datetime import UTC, datetime

from nodemesh.api.base import LEAVE_FINALIZER, Key, Resource
from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.kube.index import Index
from nodemesh.kube.records import Records, UnreadableError
from nodemesh.planning import recovery
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.recovery import KnownMesh
from nodemesh.planning.status.conditions import Problem


def _finalized(resource: Resource) -> bool:
    """Whether its record was removed on purpose, and its status is only left over."""
    return resource.deleting and LEAVE_FINALIZER not in resource.metadata.finalizers


def _meshes(
    records: Records, clusters: Index[NodeCluster], nodes: Index[Node]
) -> defaultdict[str, list[KnownMesh]]:
    """By namespace. Where a cluster's own record is missing too, its Nodes name the mesh."""
    meshes = defaultdict(list)
    for key, record in records.clusters.items():
        if record.spec:
            spec = NodeClusterSpec.model_validate(record.spec)
            meshes[key.namespace].append(KnownMesh(key.name, record.mesh_id, spec))
    for key, cluster in clusters.items():
        if cluster.status.desired_revision and not (
            records.clusters[key].spec or _finalized(cluster)
        ):
            for mesh_id in {node.status.mesh_id for node in nodes.group(key).values()}:
                if mesh_id:
                    meshes[key.namespace].append(KnownMesh(key.name, mesh_id, cluster.spec))
    return meshes


def _addresses(record: NodeRecord) -> set[tuple[str, object]]:
    m = record.membership
    return {(m.mesh_id, m.address), (m.mesh_id, m.workload_cidr)} if m else set()


def rebuild_from_statuses(
    records: Records,
    clusters: Index[NodeCluster],
    nodes: Index[Node],
    services: Index[NodeService],
    deployments: Index[HostDeployment],
) -> None:
    """Call this before any status is written. A cluster's record is rebuilt when it is planned."""
    meshes, now = _meshes(records, clusters, nodes), datetime.now(UTC)
    taken = {held for _, record in records.nodes.items() for held in _addresses(record)}
    for key, node in nodes.items():
        if records.nodes.get(key) is None and not _finalized(node):
            record = recovery.node_record(node, meshes[key.namespace])
            if taken.isdisjoint(_addresses(record)):
                taken |= _addresses(record)
                records.nodes.assume(key, record)
    for key, service in services.items():
        listed = service.status.instances
        known = listed or (listed is not None and key in records.services.unreadable)
        if known and records.services.get(key) is None and not _finalized(service):
            records.services.assume(key, recovery.service_record(service, now))
    for key, deployment in deployments.items():
        if records.deployments.get(key) is None:
            records.deployments.assume(key, recovery.deployment_record(deployment, now))


def unknown_member(
    cluster: NodeCluster, records: Records, nodes: Index[Node], services: Index[NodeService]
) -> Problem | None:
    """An unreadable record that may be this cluster's, and for which no status can stand in.

    A plan without it could take a peer or an instance off the hosts.
    """

    def may_belong(key: Key, found: Node | NodeService | None, absent: tuple[str, ...]) -> bool:
        if key.namespace != cluster.key.namespace:
            return False
        if found:
            return found.spec.cluster == cluster.key.name
        return cluster.status.phase is None or key.name in absent

    for table, objects, absent in (
        (records.nodes, nodes, cluster.status.absent_nodes),
        (records.services, services, cluster.status.absent_services),
    ):
        for key, cause in table.unreadable.items():
            if table.get(key) is None and may_belong(key, objects.get(key), absent or ()):
                return Problem(UnreadableError.reason, cause)
    return None
