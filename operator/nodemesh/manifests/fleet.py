"""Puts objects together into clusters, and finds what the operator would report of them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from nodemesh.api.base import Key, Resource
from nodemesh.api.cluster import Network, NodeCluster, NodeClusterSpec
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.node import Node
from nodemesh.api.selector import Role
from nodemesh.api.service import NodeService
from nodemesh.manifests import conflicts
from nodemesh.manifests.faults import Fault
from nodemesh.manifests.objects import Manifest
from nodemesh.manifests.validation import closest
from nodemesh.planning.core import addresses, documents, references, traits
from nodemesh.planning.core.documents import Described, Json
from nodemesh.planning.core.records import Traits
from nodemesh.planning.core.references import Broken

R = TypeVar("R", bound=Resource)


@dataclass
class Cluster:
    """A NodeCluster, and the objects that name it."""

    manifest: Manifest
    spec: NodeClusterSpec
    members: list[Manifest] = field(default_factory=list)

    def all(self, kind: type[R]) -> dict[str, R]:
        return {m.key.name: m.resource for m in self.members if isinstance(m.resource, kind)}

    def described(self) -> dict[str, Described]:
        nodes = self.all(Node).items()
        found = ((name, traits.resolve(node, self.spec), node.spec) for name, node in nodes)
        return {name: Described(t, s.address) for name, t, s in found if isinstance(t, Traits)}

    def state(self) -> Json:
        return documents.cluster_state(
            self.manifest.key.name,
            self.spec,
            self.described(),
            {name: service.spec for name, service in self.all(NodeService).items()},
            {name: deployment.spec for name, deployment in self.all(HostDeployment).items()},
        )

    def node_config(self, name: str) -> Json:
        founders = self.spec.quorum.initial_peers if self.spec.quorum else ()
        cluster = self.manifest.key.name
        return documents.node_config(cluster, self.spec, founders, self.described(), name)


@dataclass(frozen=True)
class Fleet:
    manifests: list[Manifest]
    clusters: dict[Key, Cluster]
    faults: list[Fault]
    warnings: list[Fault]  # Likely mistakes, in files that work as they are.


def _located(manifest: Manifest, broken: Iterable[Broken]) -> Iterator[Fault]:
    for where, message in broken:
        steps = re.findall(r"\[(\d+)\]|([^.\[]+)", where)
        path = tuple(name or int(position) for position, name in steps)
        yield manifest.fault(manifest.draft.written(path), message)


def _in_member(resource: Resource | None, spec: NodeClusterSpec) -> Iterable[Broken]:
    match resource:
        case Node():
            return references.in_node(resource.spec, spec)
        case NodeService() | HostDeployment():
            return references.to_groups(resource.spec, spec)
    return ()


def _among(
    cluster: Cluster, kind: type[Resource], found: Iterable[tuple[str, Broken]]
) -> Iterator[Fault]:
    manifests = {m.key.name: m for m in cluster.members if m.kind is kind}
    for name, broken in found:
        yield from _located(manifests[name], [broken])


def _unknown_entries(nodes: dict[str, Node]) -> Iterator[tuple[str, Broken]]:
    for name, external in ((name, node.spec.external) for name, node in nodes.items()):
        if external and (external.via not in nodes or nodes[external.via].spec.external):
            yield name, ("spec.external.via", f"{external.via} is no member with an agent")


def _unplaced(nodes: dict[str, Node], network: Network) -> Iterator[tuple[str, Broken]]:
    pins = {name: node.spec.address for name, node in nodes.items()}
    for name, result in addresses.allocate(network, {}, {}, pins).items():
        if isinstance(result, str):
            where = "spec.address" if pins[name] else "spec.cluster"
            yield name, (where, result.removeprefix("spec.address "))


def _in_founders(cluster: Cluster) -> Iterable[Broken]:
    """A founder that is in no file may yet enroll, if a rule gives it the role."""
    spec = cluster.spec
    nodes = {m.key.name: m for m in cluster.members if m.kind is Node}
    known = {name: node.traits for name, node in cluster.described().items()}
    roles = {traits.role_by_rule(rule, spec) for rule in spec.enrollment_rules.values()}

    def certain(name: str) -> bool:
        if name in nodes:
            return name in known and nodes[name].draft.sound("spec")
        return Role.CONTROL_PLANE not in roles

    founders = spec.quorum.initial_peers if spec.quorum else ()
    return references.in_founders(list(filter(certain, founders)), known)


def _check(cluster: Cluster, *, whole: bool) -> Iterator[Fault]:
    """Nothing is called absent unless all that could hold it was read: that is `whole`."""
    manifest, spec, sound = cluster.manifest, cluster.spec, cluster.manifest.draft.sound
    if sound("spec", "network"):
        yield from _among(cluster, Node, _unplaced(cluster.all(Node), cluster.spec.network))
        yield from _among(cluster, Node, conflicts.of_nodes(cluster.all(Node), spec.network))
    yield from _among(cluster, NodeService, conflicts.of_services(cluster.all(NodeService)))
    if sound("spec", "pools") and sound("spec", "nodeClasses"):
        yield from _located(manifest, references.to_groups(spec, spec))
        for member in cluster.members:
            yield from _located(member, _in_member(member.resource, spec))
        if whole:
            yield from _located(manifest, _in_founders(cluster))
    if whole:
        yield from _located(manifest, references.to_services(spec, cluster.all(NodeService)))
        if not spec.enrollment_rules and sound("spec", "enrollmentRules"):
            yield from _among(cluster, Node, _unknown_entries(cluster.all(Node)))
        if not (cluster.all(Node) or spec.enrollment_rules) and sound("spec", "enrollmentRules"):
            yield manifest.fault((), "no Node names this cluster, and it has no enrollmentRules")


def _unknown_nodes(cluster: Cluster) -> Iterator[Fault]:
    """Names in selectors that no file defines, and under which no rule could enroll a host."""
    defined = {m.key.name for m in cluster.members if m.kind is Node}
    rules = cluster.spec.enrollment_rules.values()
    prefixes = tuple(rule.match.hostname_prefix or "" for rule in rules)
    for manifest in (cluster.manifest, *cluster.members):
        if isinstance(manifest.resource, NodeCluster | NodeService | HostDeployment):
            spec = manifest.resource.spec
            named = references.nodes_named(spec)
            known = {name for name in named if name in defined or name.startswith(prefixes)}
            yield from _located(manifest, references.to_nodes(spec, known))


def _in_order(faults: Iterable[Fault]) -> list[Fault]:
    return sorted(faults, key=lambda fault: (fault.file, fault.line or 0, fault.field))


def _placeable(manifest: Manifest) -> bool:
    paths = (("metadata", "name"), ("metadata", "namespace"), ("spec", "cluster"))
    return manifest.resource is not None and all(manifest.draft.sound(*path) for path in paths)


def _no_cluster(manifest: Manifest, name: str, clusters: Iterable[Key]) -> Fault:
    namespace = manifest.key.namespace
    meant = closest(name, [key.name for key in clusters if key.namespace == namespace])
    hint = f"did you mean {meant}?" if meant else "pass its file too"
    message = f"there is no NodeCluster {name} in the namespace {namespace}; {hint}"
    return manifest.fault(("spec", "cluster"), message)


def assemble(found: Iterable[Manifest | Fault]) -> Fleet:
    faults: list[Fault] = []
    unique: dict[tuple[type[Resource], Key], Manifest] = {}
    whole = True
    for item in found:
        whole = whole and isinstance(item, Manifest) and _placeable(item)
        if isinstance(item, Fault):
            faults.append(item)
            continue
        faults += (item.fault(*fault) for fault in item.draft.faults)
        if item.key.name and (first := unique.setdefault((item.kind, item.key), item)) is not item:
            place = f"{first.document.file}:{first.document.line}"
            faults.append(item.fault(("metadata", "name"), f"is already defined at {place}"))

    manifests = list(unique.values())
    clusters = {
        m.key: Cluster(m, m.resource.spec) for m in manifests if isinstance(m.resource, NodeCluster)
    }
    for manifest in manifests:
        if name := manifest.resource and getattr(manifest.resource.spec, "cluster", None):
            if cluster := clusters.get(manifest.key.sibling(name)):
                cluster.members.append(manifest)
            elif whole:
                faults.append(_no_cluster(manifest, name, clusters))
    warnings: list[Fault] = []
    for cluster in clusters.values():
        faults += _check(cluster, whole=whole)
        if whole and cluster.manifest.draft.sound("spec", "enrollmentRules"):
            warnings += _unknown_nodes(cluster)
    return Fleet(manifests, clusters, _in_order(faults), _in_order(warnings))
