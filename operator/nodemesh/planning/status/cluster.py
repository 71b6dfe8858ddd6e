"""A NodeCluster's phase and conditions, summed up from its Nodes' published statuses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import datetime
from enum import Enum, auto

from nodemesh.api.base import Key
from nodemesh.api.cluster import ClusterPhase, NodeCluster, NodeClusterStatus, NodeCounts
from nodemesh.api.node import Node, NodePhase
from nodemesh.api.quorum import QuorumStatus
from nodemesh.errors import some
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.keys.plan import key_findings
from nodemesh.planning.node import attempts
from nodemesh.planning.services.limits import acme_errors
from nodemesh.planning.status.conditions import (
    Finding,
    Problem,
    kept,
    ready,
    reconciling,
    stalled,
    stamp,
    unready,
)

_LISTED = 100


class Standing(Enum):
    CONVERGED = auto()
    APPLYING = auto()
    FAILED = auto()
    WAITING = auto()


def standing(node: Node, plan: Plan, reachable: bool) -> Standing:
    status, position = node.status, plan.desired.position
    can_apply = reachable and not plan.suspended
    if status.observed_generation == node.metadata.generation:
        if status.phase is NodePhase.ERROR and node.metadata.name in plan.node_problems:
            return Standing.FAILED
        if status.phase is NodePhase.LEAVING:
            return Standing.WAITING
    if (status.observed_generation, status.mesh_id) == (node.metadata.generation, position.mesh_id):
        if status.phase is NodePhase.CONVERGED and status.applied_revision == position.revision:
            return Standing.CONVERGED
        if status.phase is NodePhase.ERROR and (
            attempts.has_failed(status, position.revision) or not can_apply
        ):
            return Standing.FAILED
    return Standing.APPLYING if can_apply else Standing.WAITING


def listed(names: Iterable[str]) -> tuple[str, ...] | None:
    """A list in a status is cut short, so that the object fits at any size of fleet."""
    return tuple(sorted(names)[:_LISTED]) or None


def _is_counted(node: Node) -> bool:
    return not (node.spec.maintenance or node.spec.external or node.spec.connector)


def still_applying(
    cluster: NodeCluster, plan: Plan, nodes: Mapping[str, Node], reachable: Callable[[Key], bool]
) -> bool:
    """A quick check that the status says that nodes are applying, and that one still is."""
    status, revision = cluster.status, plan.desired.position.revision
    said = (status.phase, status.observed_generation, status.desired_revision)
    return said == (ClusterPhase.RECONCILING, cluster.metadata.generation, revision) and any(
        _is_counted(node) and standing(node, plan, reachable(node.key)) is Standing.APPLYING
        for node in nodes.values()
    )


def _awaited(
    cluster: NodeCluster, plan: Plan, converged: Set[str], alone: Mapping[str, Iterable[str]]
) -> set[str]:
    """The converged nodes that a change still waits for, because they see no converged peer.

    The first node of a mesh converges before there is anyone to see. It fails if it goes on
    seeing nobody, but its peers do not wait for that, since it does not count against them.
    """
    said = cluster.status
    is_new = said.desired_revision != plan.desired.position.revision
    if plan.suspended or not (is_new or said.phase is ClusterPhase.RECONCILING):
        return set()
    return {name for name in converged & alone.keys() if not converged.isdisjoint(alone[name])}


def cluster_phase(standings: Set[Standing]) -> ClusterPhase:
    if Standing.APPLYING in standings:
        return ClusterPhase.RECONCILING
    if Standing.CONVERGED in standings:
        return ClusterPhase.ACTIVE if len(standings) == 1 else ClusterPhase.DEGRADED
    return ClusterPhase.ERROR if Standing.FAILED in standings else ClusterPhase.PENDING


def _quorum(
    cluster: NodeCluster, plan: Plan, reconnecting: Set[str]
) -> tuple[QuorumStatus | None, list[Finding]]:
    """What was last heard from a member stands while its agent is only reconnecting."""
    planned, previous = plan.quorum, cluster.status
    if planned is None:
        return None, []
    before = previous.quorum or QuorumStatus()
    if planned.view is None and before.leader in reconnecting:
        last = [kept(c) for c in previous.conditions if c.type.startswith("Quorum")]
        return previous.quorum, last
    awaited = reconnecting & {*planned.status.voters, *planned.status.learners}
    versions = {name: found for name, found in (before.versions or {}).items() if name in awaited}
    versions |= planned.status.versions or {}
    return planned.status.but(versions=versions or None), planned.findings


def _readiness(
    cluster: NodeCluster, plan: Plan, names: Mapping[Standing, list[str]], quorum: list[Finding]
) -> list[Finding]:
    revision = plan.desired.position.revision
    if plan.problem:
        return stalled(plan.problem.reason, plan.problem.message)
    if not names:
        return unready("NoNodes", "no Node names this cluster, or all are in maintenance")
    if Standing.APPLYING in names:
        return reconciling("Applying", f"nodes are applying revision {revision}")
    behind = [
        f"{word}: {some(names[kind])}"
        for kind, word in ((Standing.FAILED, "failed"), (Standing.WAITING, "pending"))
        if kind in names
    ]
    if plan.canaries is not None:
        chosen = some(list(plan.canaries)) or "none is healthy and connected yet"
        return reconciling("Canary", f"the change is on trial; canaries: {chosen}")
    if not behind and quorum and not quorum[0].holds:
        return (unready if plan.suspended else reconciling)("QuorumNotReady", quorum[0].message)
    if plan.suspended and cluster.spec.but(suspend=False) != plan.spec.but(suspend=False):
        return unready("Suspended", "the cluster is suspended, so no host has the changed spec")
    if not behind:
        return ready("Converged", f"every node applied revision {revision}")
    reason = "NodesFailed" if Standing.FAILED in names else "NodesPending"
    return (unready if plan.suspended else reconciling)(reason, "; ".join(behind))


def describe_cluster(
    cluster: NodeCluster,
    plan: Plan,
    nodes: Mapping[str, Node],
    records: Mapping[str, NodeRecord],
    reachable: Set[str],
    reconnecting: Set[str],
    alone: Mapping[str, Iterable[str]],
    now: datetime,
    warnings: Iterable[Finding] = (),
) -> NodeClusterStatus:
    """`nodes` are those that name the cluster, and `records` those that mention it.

    `alone` has the nodes that see no peer at all, each with the peers that it misses.
    """
    absent = listed(n for n, record in records.items() if record.membership and n not in nodes)
    nodes = {name: node for name, node in nodes.items() if _is_counted(node)}
    standings = {name: standing(nodes[name], plan, name in reachable) for name in sorted(nodes)}
    settled = {name for name, found in standings.items() if found is Standing.CONVERGED}
    awaited = _awaited(cluster, plan, (reachable - reconnecting) & settled, alone)
    names: defaultdict[Standing, list[str]] = defaultdict(list)
    for name, found in standings.items():
        names[Standing.APPLYING if name in awaited else found].append(name)
    quorum, of_quorum = _quorum(cluster, plan, reconnecting)
    findings = [*_readiness(cluster, plan, names, of_quorum), *of_quorum, *warnings]
    findings += [*key_findings(plan.keys), *plan.cluster_findings]
    if away := sorted(nodes.keys() - reachable):
        findings.append(Finding("NodesReachable", False, "Unreachable", f"offline: {some(away)}"))
    else:
        findings.append(Finding("NodesReachable", True, "Connected", "no member is offline"))
    if broken := list(plan.broken_references):
        findings.append(Finding("ReferencesResolved", False, "UnknownReference", some(broken, 5)))
    else:
        findings.append(Finding("ReferencesResolved", True, "Resolved", "every name is known"))
    if errors := [f"{field} {error}" for field, error in acme_errors(plan.spec.acme)]:
        findings.append(Finding("AcmeValid", False, "InvalidAcme", "; ".join(errors)))
    if plan.suspended:
        findings.append(Finding("Suspended", True, "Suspended", "no host is being changed"))

    converged = len(names.get(Standing.CONVERGED, ()))
    status = NodeClusterStatus(
        phase=cluster_phase(names.keys()),
        desired_revision=plan.desired.position.revision,
        nodes=NodeCounts(
            total=len(nodes),
            converged=converged,
            reachable=len(nodes) - len(away),
            summary=f"{converged}/{len(nodes)}",
        ),
        quorum=quorum,
        pending_leaves=listed(name for name, record in records.items() if record.leave),
        absent_nodes=absent,
        trust_bundle=plan.trust_bundle,
        keys={name.value: key.status for name, key in plan.keys.items()} or None,
    )
    return stamp(status, cluster, findings, now)


def unplanned(
    cluster: NodeCluster, problem: Problem, now: datetime, warnings: Iterable[Finding] = ()
) -> NodeClusterStatus:
    """The status of a cluster for which no plan can be made. Its hosts are left as they are."""
    quorum = cluster.status.quorum
    # This shows that the quorum had formed, in case the cluster's record is lost.
    formed = quorum and QuorumStatus(membership_version=quorum.membership_version)
    status = NodeClusterStatus(desired_revision=cluster.status.desired_revision, quorum=formed)
    return stamp(status, cluster, [*problem.findings(), *warnings], now)
