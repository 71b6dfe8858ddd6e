"""Who may open a connection to a node and its instances. The firewall is rendered from this."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from itertools import product

from nodemesh.protocol.mesh import (
    DNS_PORT,
    GOSSIP_PORT,
    HTTP_PORT,
    HTTPS_PORT,
    Assignment,
    Group,
    Mesh,
    PortRange,
    Rule,
)
from nodemesh.protocol.quorum import CLIENT_PORT, PEER_PORT
from nodemesh.protocol.services import MTLS_PORT


@dataclass(frozen=True)
class Target:
    address: IPv4Address | IPv4Network
    ports: tuple[PortRange, ...] = ()  # Every port and protocol, if empty.


@dataclass(frozen=True)
class Opening:
    kind: str
    name: str
    targets: tuple[Target, ...]
    networks: tuple[IPv4Network, ...] = ()
    addresses: frozenset[IPv4Address] = frozenset()

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"


def tcp(*ports: int) -> tuple[PortRange, ...]:
    return tuple(PortRange("tcp", port, port) for port in ports)


def _tcp_and_udp(port: int) -> tuple[PortRange, ...]:
    return (*tcp(port), PortRange("udp", port, port))


def _instances_of(mesh: Mesh, services: Iterable[str]) -> set[IPv4Address]:
    known = (mesh.services[name] for name in services if name in mesh.services)
    return {instance.address for service in known for instance in service.instances.values()}


def _opening(kind: str, name: str, mesh: Mesh, group: Group, targets: list[Target]) -> Opening:
    nodes = {mesh.members[node].address for node in group.nodes if node in mesh.members}
    networks = (mesh.network.cidr,) if group.everyone else ()
    # Outside clients appear under the workload gateway of the speaker that let them in.
    speakers = mesh.bgp.speakers if mesh.bgp and group.cidrs else ()
    gates = {mesh.members[speaker].workload_gateway for speaker in speakers}
    addresses = frozenset(nodes | gates | _instances_of(mesh, group.services))
    return Opening(kind, name, tuple(dict.fromkeys(targets)), networks, addresses)


def _rule_targets(rule: Rule, mesh: Mesh, node: str | None) -> Iterator[Target]:
    """What a rule opens on one node, or on all."""
    if node is None and rule.targets.everyone:
        yield Target(mesh.network.cidr, rule.ports)
    guests = [name for name, member in mesh.members.items() if node and member.via == node]
    lans = mesh.members[node].routes if node else ()
    for block, lan in product(rule.targets.cidrs, lans):
        if block.overlaps(lan):
            yield Target(max(block, lan, key=lambda network: network.prefixlen), rule.ports)
    for name in [node, *guests] if node else sorted(rule.targets.nodes):
        if name in rule.targets and name in mesh.members:
            yield Target(mesh.members[name].address, rule.ports)
    for service in (mesh.services[name] for name in rule.targets.services if name in mesh.services):
        for _, instance in sorted(service.instances.items()):
            if node not in (None, instance.node):
                continue
            if not service.external:
                yield Target(instance.address, rule.ports)
            # An external service shares its node's address, so only its own ports are its own.
            elif ports := tuple(
                PortRange(own.protocol, own.port, own.port)
                for own in instance.ports
                if covers(rule.ports, own.protocol, own.port)
            ):
                yield Target(instance.address, ports)


def covers(ports: tuple[PortRange, ...], protocol: str, port: int) -> bool:
    return not ports or any(p.protocol == protocol and p.first <= port <= p.last for p in ports)


def _for_proxies(wanted: Assignment) -> Iterator[Opening]:
    mesh = wanted.mesh
    for name in sorted({workload.service for workload in mesh.private.workloads.values()}):
        service = mesh.services[name]
        if not (service.site or service.policy):
            continue
        fronts = {n: True for n, member in mesh.members.items() if service.site and member.ingress}
        callers = Group(nodes=fronts, services=service.policy.callers if service.policy else ())
        targets = [
            Target(instance.address, tcp(MTLS_PORT if service.policy else instance.http_port))
            for _, instance in sorted(service.instances.items())
            if instance.node == wanted.node and instance.http_port
        ]
        yield _opening("service", name, mesh, callers, targets)


def openings(wanted: Assignment) -> Iterator[Opening]:
    mesh, me = wanted.mesh, wanted.me

    def own(name: str, ports: tuple[PortRange, ...], *networks: IPv4Network) -> Opening:
        return Opening("nodemesh", name, (Target(me.address, ports),), networks)

    yield own("gossip", _tcp_and_udp(GOSSIP_PORT), mesh.network.cidr)
    yield own("dns", _tcp_and_udp(DNS_PORT), *mesh.network.ranges)
    if me.ingress:
        yield own("ingress", tcp(HTTP_PORT, HTTPS_PORT), *mesh.network.ranges)
    if mesh.quorum and wanted.node in mesh.quorum.peers:
        peers = dict.fromkeys(mesh.quorum.peers, True)
        for name, port, nodes in (
            ("quorum-peers", PEER_PORT, peers),
            ("quorum-clients", CLIENT_PORT, peers | mesh.quorum.clients),
        ):
            yield _opening(
                "nodemesh", name, mesh, Group(nodes=nodes), [Target(me.address, tcp(port))]
            )
    yield from _for_proxies(wanted)
    if mesh.firewall.allow_all:
        guests = (guest.address for guest in wanted.guests.values())
        everything = (
            *map(Target, (me.address, *guests)),
            *map(Target, (me.workload_cidr, *me.routes)),
        )
        yield Opening("defaultAction", "Allow", everything, mesh.network.ranges)
    for name, rule in sorted(mesh.firewall.rules.items()):
        if targets := list(_rule_targets(rule, mesh, wanted.node)):
            yield _opening("rule", name, mesh, rule.sources, targets)


def entrances(wanted: Assignment) -> Iterator[Opening]:
    """What a speaker lets in from outside. Only it sees the true source, so it judges for all."""
    for name, rule in sorted(wanted.mesh.firewall.rules.items()) if wanted.speaks else ():
        if rule.sources.cidrs:
            targets = tuple(dict.fromkeys(_rule_targets(rule, wanted.mesh, None)))
            yield Opening("rule", name, targets, rule.sources.cidrs)


def closures(wanted: Assignment) -> Iterator[tuple[str, IPv4Address, int]]:
    """The plain TCP ports that a Strict policy closes, whatever any rule says, by service."""
    for name, service in wanted.protected.items():
        if service.policy and service.policy.strict:
            here = (i for i in service.instances.values() if i.node == wanted.node)
            yield from sorted({(name, i.address, i.http_port) for i in here if i.http_port})
