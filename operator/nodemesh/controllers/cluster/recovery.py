"""Rebuilds the records that were lost while the operator was stopped, or cannot be read.

It also checks those that came from a backup.
"""

from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import LEAVE_FINALIZER, Key, Resource
from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.planning import OvertakenError, compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.kube.records import UnreadableError
from nodemesh.planning import recovery
from nodemesh.planning.core.records import NodeRecord, ServiceRecord, Traits
from nodemesh.planning.jobs import changes as job_changes
from nodemesh.planning.recovery import KnownMesh
from nodemesh.planning.services import restored
from nodemesh.planning.status.conditions import Problem


class StalledError(NodemeshError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


def _finalized(resource: Resource) -> bool:
    """Whether its record was removed on purpose, and its status is only left over."""
    return resource.deleting and LEAVE_FINALIZER not in resource.metadata.finalizers


def _meshes(store: Store) -> defaultdict[str, list[KnownMesh]]:
    """By namespace. Where a cluster's own record is missing too, its Nodes name the mesh."""
    meshes, records = defaultdict(list), store.records
    for key, record in records.clusters.items():
        if record.spec:
            spec = NodeClusterSpec.model_validate(record.spec)
            meshes[key.namespace].append(KnownMesh(key.name, record.mesh_id, spec))
    for key, cluster in store.clusters.items():
        if cluster.status.desired_revision and not (
            records.clusters[key].spec or _finalized(cluster)
        ):
            for mesh_id in {node.status.mesh_id for node in store.nodes.group(key).values()}:
                if mesh_id:
                    meshes[key.namespace].append(KnownMesh(key.name, mesh_id, cluster.spec))
    return meshes


def _addresses(record: NodeRecord) -> set[tuple[str, object]]:
    m = record.membership
    return {(m.mesh_id, m.address), (m.mesh_id, m.workload_cidr)} if m else set()


def rebuild_from_statuses(store: Store) -> None:
    """Call this before any status is written. A cluster's record is rebuilt when it is planned."""
    records, meshes, now = store.records, _meshes(store), datetime.now(UTC)
    taken = {held for _, record in records.nodes.items() for held in _addresses(record)}
    for key, node in store.nodes.items():
        if records.nodes.get(key) is None and not _finalized(node):
            record = recovery.node_record(node, meshes[key.namespace])
            if taken.isdisjoint(_addresses(record)):
                taken |= _addresses(record)
                records.nodes.assume(key, record)
    for key, service in store.services.items():
        listed = service.status.instances
        unreadable = listed is not None and key in records.services.unreadable
        known = listed or service.status.volumes or service.status.before_rollout or unreadable
        if known and records.services.get(key) is None and not _finalized(service):
            records.services.assume(key, recovery.service_record(service, now))
    for key, job in store.jobs.items():
        if job.status.spec_digest and records.jobs.get(key) is None and not _finalized(job):
            records.jobs.assume(key, job_changes.rebuilt(job, now))
    for key, deployment in store.deployments.items():
        if records.deployments.get(key) is None:
            records.deployments.assume(key, recovery.deployment_record(deployment, now))


def unknown_member(store: Store, cluster: NodeCluster) -> Problem | None:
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
        (store.records.nodes, store.nodes, cluster.status.absent_nodes),
        (store.records.services, store.services, cluster.status.absent_services),
    ):
        for key, cause in table.unreadable.items():
            if table.get(key) is None and may_belong(key, objects.get(key), absent or ()):
                return Problem(UnreadableError.reason, cause)
    return None


async def require_records(store: Store, agents: Agents, cluster: NodeCluster) -> None:
    """A cluster that has members and no record has lost it, and must not found a new mesh."""
    key, clusters = cluster.key, store.records.clusters
    if problem := unknown_member(store, cluster):
        raise StalledError(problem)
    if clusters[key].mesh_id or key in clusters.unreadable:
        return
    records = store.records.nodes.group(key).items()
    if members := {name: r.membership for name, r in records if r.membership}:
        leaving = {n: replace(r.leave, traits=Traits("leaving")) for n, r in records if r.leave}
        rebuilt = recovery.cluster_record(cluster, members, agents.hosts(key, members | leaving))
        if isinstance(rebuilt, Problem):
            raise StalledError(rebuilt)
        await clusters.update(key, lambda r: r if r.mesh_id else rebuilt)
        store.events.warning(cluster, "RecordRebuilt", "its lost record was rebuilt")


async def confirm_restored(store: Store, agents: Agents, cluster: NodeCluster) -> None:
    """Stall the cluster until no record from a backup can start what has been replaced."""
    key = cluster.key
    records = store.records.services.group(key)
    if not (names := [name for name, record in records.items() if record.restored]):
        return
    listed = cluster.metadata.annotations.get(restored.DISCARD_ANNOTATION, "")
    jobs = store.records.jobs.group(key).values()
    result = await compute(
        restored.brought_up_to_date,
        records,
        store.services.group(key),
        agents.hosts(key, store.members(key)),
        {job.placement.address for job in jobs if job.placement},
        listed.replace(",", " ").split(),
    )
    if isinstance(result, Problem):
        raise StalledError(result)

    def save(name: str, record: ServiceRecord) -> ServiceRecord:
        if record != records[name]:
            raise OvertakenError
        return result[name]

    changes = {key.sibling(name): partial(save, name) for name in names}
    for refusal in (await store.records.services.update_each(changes)).values():
        raise refusal
