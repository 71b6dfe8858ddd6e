"""The documents that nodemesh generates for other programs: their formats are public."""

from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import Traits

FORMAT_VERSION = 1

Json = dict[str, Any]


@dataclass(frozen=True)
class Described:
    """A node. Offline, its addresses are known only if they are pinned."""

    traits: Traits
    address: IPv4Address | None = None
    workload_cidr: IPv4Network | None = None


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _header(cluster: str, spec: NodeClusterSpec) -> Json:
    return _given(
        version=FORMAT_VERSION,
        clusterID=spec.cluster_id or cluster,
        environment=spec.environment,
        domain=spec.dns.domain,
        asn=spec.bgp.asn if spec.bgp else None,
    )


def _node(node: Described) -> Json:
    return _given(
        role=node.traits.role,
        address=_text(node.address),
        workloadCIDR=_text(node.workload_cidr),
        services=list(node.traits.services),
        pool=node.traits.pool,
        nodeClass=node.traits.node_class,
        labels=node.traits.labels,
        ingress=node.traits.ingress,
    )


def node_config(
    cluster: str,
    spec: NodeClusterSpec,
    founders: tuple[str, ...],
    nodes: Mapping[str, Described],
    name: str,
) -> Json:
    """One host's `cluster-config.json`."""
    addresses = {founder: nodes[founder].address for founder in founders if founder in nodes}
    return {
        **_header(cluster, spec),
        "name": name,
        **_node(nodes[name]),
        "bootstrap": founders[:1] == (name,),
        "founders": [_given(name=f, address=_text(addresses.get(f))) for f in founders],
    }


def _service(spec: NodeServiceSpec) -> Json:
    """Commands and values are left out, since people put secrets there."""
    public = ("replicas", "placement", "external", "ports", "ingress")
    return {name: value for name, value in spec.document().items() if name in public}


def _deployment(spec: HostDeploymentSpec) -> Json:
    public = ("selector", "revision", "maxUnavailable", "suspend")
    return {name: value for name, value in spec.document().items() if name in public}


def cluster_state(
    cluster: str,
    spec: NodeClusterSpec,
    nodes: Mapping[str, Described],
    services: Mapping[str, NodeServiceSpec],
    deployments: Mapping[str, HostDeploymentSpec],
) -> Json:
    written = spec.document()
    return {
        **_header(cluster, spec),
        "nodes": {name: _node(node) for name, node in nodes.items()},
        **{
            part: written[part]
            for part in ("nodeClasses", "pools", "enrollmentRules", "mtlsPolicies")
        },
        "firewall": written["firewall"],
        "services": {name: _service(service) for name, service in services.items()},
        "hostDeployments": {name: _deployment(entry) for name, entry in deployments.items()},
    }
