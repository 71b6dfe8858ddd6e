"""Finds routes, keys and host names that two objects of one cluster both claim."""

from collections.abc import Iterator, Mapping

from nodemesh.api.cluster import Network
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.planning.core.references import Broken


def of_nodes(nodes: Mapping[str, Node], network: Network) -> Iterator[tuple[str, Broken]]:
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


def of_services(services: Mapping[str, NodeService]) -> Iterator[tuple[str, Broken]]:
    owners: dict[str, str] = {}
    for name, service in services.items():
        for position, host in enumerate(service.spec.ingress.hosts if service.spec.ingress else ()):
            if (owner := owners.setdefault(host, name)) != name:
                yield name, (f"spec.ingress.hosts[{position}]", f"{owner} serves {host} too")
