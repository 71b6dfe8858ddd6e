"""Finds the errors that show only when a cluster's Nodes or services are seen together."""

from collections.abc import Iterator, Mapping

from nodemesh.api.cluster import Network, NodeClusterSpec
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.planning.core.addresses import allocate
from nodemesh.planning.core.references import Broken
from nodemesh.planning.services import claims


def of_nodes(nodes: Mapping[str, Node], network: Network) -> Iterator[tuple[str, Broken]]:
    pins = {name: node.spec.address for name, node in nodes.items()}
    for name, result in allocate(network, {}, {}, pins, {}).items():
        if isinstance(result, tuple):
            yield name, result
    taken = [(block, "the mesh") for block in (network.cidr, network.workload_cidr)]
    keys: dict[str, str] = {}
    for name, node in nodes.items():
        for position, lan in enumerate(node.spec.routes):
            if owner := next((o for block, o in taken if o != name and lan.overlaps(block)), None):
                yield name, (f"spec.routes[{position}]", f"{lan} overlaps a range of {owner}")
            else:
                taken.append((lan, name))
        external = node.spec.external
        if external and (holder := keys.setdefault(external.public_key, name)) != name:
            yield name, ("spec.external.publicKey", f"is also the key of {holder}; make another")


def of_vias(nodes: Mapping[str, Node]) -> Iterator[tuple[str, Broken]]:
    for name, external in ((name, node.spec.external) for name, node in nodes.items()):
        if external and (external.via not in nodes or nodes[external.via].spec.external):
            yield name, ("spec.external.via", f"{external.via} is no member with an agent")


def of_services(services: Mapping[str, NodeService]) -> Iterator[tuple[str, Broken]]:
    claimed = claims.HostClaims()
    for name, ingress in ((n, s.spec.ingress) for n, s in services.items() if s.spec.ingress):
        for position, host in enumerate(ingress.hosts):
            texts = {}
            for route in claims.routes_of(ingress, host):
                if refusal := claimed.claim(name, ingress, route):
                    owner, problem = refusal
                    taken = problem.reason == "HostNameTaken"
                    texts[problem.reason] = (
                        f"{owner} serves {route} too" if taken else problem.message
                    )
            yield from ((name, (f"spec.ingress.hosts[{position}]", t)) for t in texts.values())


def of_published_ports(
    services: Mapping[str, NodeService], cluster: NodeClusterSpec
) -> Iterator[tuple[str, Broken]]:
    specs = {name: service.spec for name, service in services.items()}
    for name, port, problem in claims.published_ports(specs, cluster):
        if problem:
            yield name, (f"spec.ports[{specs[name].ports.index(port)}].publish", problem.message)
