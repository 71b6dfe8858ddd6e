"""The documents that nodemesh generates for other programs: their formats are public."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from nodemesh.api.base import Model
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.api.job import NodeJobSpec
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import Membership, Traits

FORMAT_VERSION = 1
# The fields that are published. Commands and values are left out, since people put secrets there.
_OF_CLUSTER = ("nodeClasses", "pools", "enrollmentRules", "mtlsPolicies", "firewall")
_OF_SERVICE = ("replicas", "placement", "external", "ports", "ingress")
_OF_JOB = ("service", "placement", "schedule", "timeZone", "suspend")
_OF_DEPLOYMENT = ("selector", "revision", "maxUnavailable", "suspend")

Json = dict[str, Any]


@dataclass(frozen=True)
class Described:
    """A node as the files alone describe it. It has an address only if that is pinned."""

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


def _node(node: Described | Membership) -> Json:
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
    nodes: Mapping[str, Described | Membership],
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


def _public(spec: Model, fields: Container[str]) -> Json:
    return {name: value for name, value in spec.document().items() if name in fields}


def _service(spec: NodeServiceSpec) -> Json:
    return _public(spec, _OF_SERVICE) | _given(everyNode=spec.every_node or None)


def cluster_state(
    cluster: str,
    spec: NodeClusterSpec,
    nodes: Mapping[str, Described | Membership],
    services: Mapping[str, NodeServiceSpec],
    deployments: Mapping[str, HostDeploymentSpec],
    jobs: Mapping[str, NodeJobSpec] | None = None,
) -> Json:
    return {
        **_header(cluster, spec),
        "nodes": {name: _node(node) for name, node in nodes.items()},
        **_public(spec, _OF_CLUSTER),
        "services": {name: _service(each) for name, each in services.items()},
        "hostDeployments": {name: _public(d, _OF_DEPLOYMENT) for name, d in deployments.items()},
        **({"jobs": {name: _public(job, _OF_JOB) for name, job in jobs.items()}} if jobs else {}),
    }
