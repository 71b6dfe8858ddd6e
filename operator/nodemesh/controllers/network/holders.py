"""Records who is issued certificates, so that they can be revoked when the host is removed."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.controllers.network.access import statuses, stuck_hosts
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import some
from nodemesh.pki.certificates import BACKDATE
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.holders import Holders, after_issue, holder_of
from nodemesh.planning.core.records import ClusterRecord, HolderRecord, Membership
from nodemesh.planning.network import revoked_certificates
from nodemesh.planning.status.conditions import Finding
from nodemesh.protocol.mesh import Subject


async def record_issue(
    store: Store, node: Key, mesh_id: str, subject: Subject, lifetime: timedelta
) -> None:
    """This must have returned before the host gets the certificate."""
    cluster, now = store.records.nodes[node].cluster, datetime.now(UTC)

    def note(record: HolderRecord) -> HolderRecord:
        record = replace(record, cluster=cluster, mesh_id=mesh_id, node=node.name)
        return after_issue(record, subject.authority, now, lifetime)

    if subject.holder:
        await store.records.holders.update(node.sibling(subject.holder), note)


async def forget_expired(store: Store) -> None:
    """A host's clock may be behind, so a certificate is listed for a little longer."""
    old = datetime.now(UTC) - BACKDATE

    def unless_renewed(record: HolderRecord) -> HolderRecord:
        return record if record.expires and record.expires > old else HolderRecord()

    holders = store.records.holders
    expired = (key for key, record in holders.items() if unless_renewed(record) != record)
    await holders.update_each(dict.fromkeys(expired, unless_renewed))


def watch(store: Store, replan: Callable[[Key], None]) -> None:
    """A record may expire after its host was removed, or be written while it is."""

    def changed(key: Key, old: HolderRecord | None, new: HolderRecord | None) -> None:
        if (record := new or old) and record.cluster:
            node = store.records.nodes[key.sibling(record.node)]
            member = node.membership
            if not member or holder_of(record.node, member, node.identity) != key.name:
                replan(key.sibling(record.cluster))

    store.records.holders.listeners.append(changed)


def of_cluster(
    store: Store, cluster: Key, record: ClusterRecord, members: Mapping[str, Membership]
) -> Holders:
    current = {
        name: holder_of(name, member, store.records.nodes[cluster.sibling(name)].identity)
        for name, member in members.items()
        if member.addresses
    }
    in_use = set(current.values())
    former = {
        holder: found
        for holder, found in store.records.holders.group(cluster).items()
        if found.mesh_id == record.mesh_id and holder not in in_use
    }
    hosts = statuses(store, cluster, current)
    return revoked_certificates.decide(record.revoked, Holders(current, former), members, hosts)


def announce(store: Store, cluster: NodeCluster, old: Holders, new: Holders) -> None:
    if nodes := sorted({new.former[holder].node for holder in new.former.keys() - old.former}):
        message = f"the certificates that were issued to {some(nodes)} are revoked"
        store.events.normal(cluster, "CertificatesRevoked", message)
    if new.unnamed_refused and not old.unnamed_refused:
        message = "every member has new certificates, so those of release 0.1 are revoked"
        store.events.normal(cluster, "CertificatesRevoked", message)


def findings(store: Store, agents: Agents, cluster: Key, plan: Plan) -> list[Finding]:
    record = store.records.clusters[cluster]
    if not (plan.holders.former or plan.holders.older_removed):
        return []
    members = {n: m for n, m in store.members(cluster).items() if n in plan.holders.current}
    hosts = statuses(store, cluster, members)
    stuck = set(hosts if plan.suspended else stuck_hosts(agents.presence, cluster, hosts))
    reports = {name: agents.report(cluster.sibling(name)) for name in record.quorum.members}
    engines = {name: r.quorum.engine for name, r in reports.items() if r and r.quorum}
    restarting = {name for name, engine in engines.items() if engine and engine.ignores_revoked}
    return revoked_certificates.findings(record.revoked, plan, members, hosts, stuck, restarting)
