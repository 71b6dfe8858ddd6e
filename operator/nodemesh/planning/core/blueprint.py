"""What every host of a cluster must do, as a function of its spec and its records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nodemesh.api import firewall as api
from nodemesh.api.bgp import Bgp
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.planning.core import documents
from nodemesh.planning.core.records import Membership, QuorumRecord, ServiceRecord, Traits
from nodemesh.planning.core.selectors import select, selects_everyone
from nodemesh.planning.quorum import view as quorum_document
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.view import plan_services, specs_of
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import mesh
from nodemesh.protocol.codec import Value
from nodemesh.protocol.documents import CONFIG_FILE, as_text
from nodemesh.protocol.mesh import Mesh, Private
from nodemesh.protocol.names import Names
from nodemesh.protocol.services import Acme


class Blueprint(Value):
    mesh: Mesh
    private: dict[str, Private] = {}


@dataclass(frozen=True)
class Sources:
    """All that a blueprint is drawn from."""

    name: str
    spec: NodeClusterSpec
    mesh_id: str
    gossip_key: str = field(repr=False)
    members: Mapping[str, Membership]
    services: Mapping[str, ServiceRecord] = field(default_factory=dict)
    secrets: Secrets = field(default_factory=dict)
    deployments: Mapping[str, HostDeploymentSpec] = field(default_factory=dict)
    quorum: QuorumRecord = field(default_factory=QuorumRecord)
    trial: NodeClusterSpec | None = None  # Its port, MTU and firewall go to the canaries.
    canaries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Drawing:
    blueprint: Blueprint
    state: str
    service_problems: dict[str, Problem]


def _group(side: api.Side, traits: Mapping[str, Traits]) -> mesh.Group:
    if side.services:
        return mesh.Group(services=tuple(sorted(set(side.services))))
    if side.cidrs:
        return mesh.Group(cidrs=tuple(sorted(set(side.cidrs))))
    if selects_everyone(side):
        return mesh.Group(everyone=True)
    return mesh.Group(nodes=dict.fromkeys(select(side, traits), True))


def _ports(ports: Iterable[api.PortRange]) -> tuple[mesh.PortRange, ...]:
    ranges = sorted({(p.protocol, p.port, p.end_port or p.port) for p in ports})
    return tuple(mesh.PortRange(kind.wire, low, high) for kind, low, high in ranges)


def _firewall(spec: api.Firewall, traits: Mapping[str, Traits]) -> mesh.Firewall:
    """Rules that can have no effect are left out, so editing one makes no revision."""
    allow_all, rules = spec.default_action is api.Action.ALLOW, {}
    for rule in spec.rules:
        sources, targets = _group(rule.source, traits), _group(rule.target, traits)
        if mesh.Group() not in (sources, targets) and (sources.cidrs or not allow_all):
            rules[rule.name] = mesh.Rule(sources, targets, _ports(rule.ports or ()))
    return mesh.Firewall(allow_all, rules, tuple(sorted(set(spec.container_interfaces))))


def _bgp(spec: Bgp | None, traits: Mapping[str, Traits]) -> mesh.Bgp | None:
    speakers = select(spec.speakers, traits) if spec and spec.speakers else ()
    if not (spec and speakers):
        return None
    neighbors = sorted((neighbor.address, neighbor.asn) for neighbor in spec.neighbors)
    return mesh.Bgp(spec.asn, tuple(speakers), tuple(mesh.Neighbor(*pair) for pair in neighbors))


def _peers(sources: Sources) -> dict[str, mesh.Member]:
    members, trial = sources.members, sources.trial
    hosts = {name for name, member in members.items() if member.addresses}
    moved = (
        trial.network.port if trial and trial.network.port != sources.spec.network.port else None
    )
    return {
        name: mesh.Member(
            address=member.address,
            workload_cidr=member.workload_cidr,
            public_key=member.public_key,
            endpoint=member.endpoint,
            addresses=member.addresses,
            seen_from=member.seen_from,
            port=moved if name in sources.canaries else None,
            ingress=member.traits.ingress and name in hosts,
            relay=member.traits.relay,
            routes=member.routes,
            via=member.via,
        )
        for name, member in members.items()
        if member.public_key and (name in hosts or member.via in hosts)
    }


def _documents(sources: Sources, peers: Iterable[str], private: dict[str, Private]) -> str:
    """Give each host its configuration file, and return the cluster's state."""
    spec = sources.spec
    nodes = {
        n: documents.Described(m.traits, m.address, m.workload_cidr)
        for n, m in sources.members.items()
    }
    founders = (sources.quorum.founders or spec.quorum.initial_peers) if spec.quorum else ()
    for name in peers:
        config = documents.node_config(sources.name, spec, founders, nodes, name)
        private[name].files[CONFIG_FILE] = as_text(config)
    services = {name: specs_of(record)[record.version] for name, record in sources.services.items()}
    return as_text(
        documents.cluster_state(sources.name, spec, nodes, services, sources.deployments)
    )


def draw(sources: Sources) -> Drawing:
    spec, network, peers = sources.spec, sources.spec.network, _peers(sources)
    members = {name: sources.members[name] for name, peer in peers.items() if peer.via is None}
    traits = {name: sources.members[name].traits for name in peers}
    ingress = {name: peers[name].ingress for name in members}
    planned = plan_services(spec, sources.services, ingress, sources.secrets)
    state, quorum = _documents(sources, members, planned.private), None
    if sources.trial:
        trial = mesh.Trial(_firewall(sources.trial.firewall, traits), sources.trial.network.mtu)
        for name in members.keys() & sources.canaries:
            planned.private[name] = replace(planned.private[name], trial=trial)
    if spec.quorum:
        quorum = quorum_document.shared_part(spec.quorum, sources.quorum, sources.mesh_id, members)
        names = Names(spec.dns.domain)
        quorum_document.add_private_parts(
            planned.private, quorum, sources.quorum, members, names, state
        )
    uses_acme = any(s.site and s.site.tls == "ACME" for s in planned.services.values())
    shared = Mesh(
        network=mesh.Network(
            network.cidr, network.workload_cidr, network.interface, network.port, network.mtu
        ),
        firewall=_firewall(spec.firewall, traits),
        members=peers,
        domain=spec.dns.domain,
        gossip_key=sources.gossip_key,
        services=planned.services,
        acme=Acme(spec.acme.server, spec.acme.email, spec.acme.ca_bundle) if uses_acme else None,
        quorum=quorum,
        bgp=_bgp(spec.bgp, {name: traits[name] for name in members}),
    )
    return Drawing(Blueprint(shared, dict(planned.private)), state, planned.problems)
