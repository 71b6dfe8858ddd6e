"""The revisions of a cluster's mesh, and the plan that holds the present one."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import msgspec

from nodemesh import mergepatch
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import ROTATE_ANNOTATION, Node
from nodemesh.mergepatch import Document
from nodemesh.planning.core import references
from nodemesh.planning.core.blueprint import Blueprint
from nodemesh.planning.core.membership import introduced
from nodemesh.planning.core.records import ClusterRecord, Membership
from nodemesh.planning.quorum.judge import Verdict
from nodemesh.planning.services.scheduling import Schedule
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import Mesh, Private
from nodemesh.protocol.messages import Hello, Position

# How far an agent's word can raise a revision, after the records were restored from a backup.
MAX_REVISION_GAP = 1_000_000
_NOTHING = Private()


def next_position(
    record: ClusterRecord, blueprint: Blueprint, held: Iterable[Position]
) -> Position:
    """Keep the revision unless the mesh changed, or a host holds one that the record forgot."""
    digest = hashlib.sha256(codec.encode(blueprint)).hexdigest()[:32]
    forgotten = [
        position.revision
        for position in held
        if position.mesh_id == record.mesh_id
        and record.revision <= position.revision <= record.revision + MAX_REVISION_GAP
        and (position.revision, position.digest) != (record.revision, record.digest)
    ]
    revision = record.revision
    if forgotten or digest != record.digest:
        revision = max(forgotten, default=revision) + 1
    return Position(mesh_id=record.mesh_id, revision=revision, digest=digest)


def says_nothing_new(hello: Hello, node: Node, member: Membership, position: Position) -> bool:
    """Whether a reconnect leaves the plan as it is, which spares planning again."""
    newest = hello.newest
    ahead = newest is not None and newest != position and newest.revision >= position.revision
    asked = node.metadata.annotations.get(ROTATE_ANNOTATION)
    owes_rotation = asked not in (None, member.rotation_request)
    return introduced(member, hello) == member and not (ahead or owes_rotation)


def refusal(spec: NodeClusterSpec, accepted: NodeClusterSpec) -> Problem | None:
    """Judge a spec against the running mesh, which may be older than the object."""
    new, old = spec.network.document(), accepted.network.document()
    for name in ("cidr", "workloadCIDR", "interface"):
        if new[name] != old[name]:
            return Problem(
                "NetworkMismatch",
                f"spec.network.{name} is {new[name]}, but the hosts run a mesh of this name with "
                f"{old[name]}; create the NodeCluster with that value, or delete it with "
                "deletionPolicy: Leave to start afresh",
            )
    return None


@dataclass(frozen=True)
class Desired:
    """One revision of a mesh, ready to be sent."""

    position: Position
    blueprint: Blueprint
    _patches: dict[Position, Document] = field(default_factory=dict, compare=False)

    @property
    def mesh(self) -> Mesh:
        return self.blueprint.mesh

    @cached_property
    def document(self) -> Document:
        return codec.to_document(self.mesh)

    @cached_property
    def encoded_members(self) -> msgspec.Raw:
        """They are most of a whole document, and the same for every host that needs one."""
        return msgspec.Raw(codec.encode(self.mesh.members))

    @cached_property
    def entries(self) -> Counter[str | None]:
        """How many members come in through each node, and under None those with an agent."""
        return Counter(member.via for member in self.mesh.members.values())

    def private(self, node: str) -> Private:
        return self.blueprint.private.get(node, _NOTHING)

    def patch_from(self, base: "Desired | None", node: str) -> Document:
        """Nearly all agents hold the same base, so the shared delta is computed once."""
        if base and base.position not in self._patches:
            self._patches[base.position] = mergepatch.diff(base.document, self.document)
        shared = self._patches[base.position] if base else self.document
        old, new = base.private(node) if base else _NOTHING, self.private(node)
        if old == new:
            return shared
        return shared | {"private": mergepatch.diff(codec.to_document(old), codec.to_document(new))}


@dataclass(frozen=True)
class Plan:
    """What one reconciliation decided for a cluster."""

    spec: NodeClusterSpec  # The spec in force: the last accepted one while `problem` is set.
    suspended: bool
    desired: Desired
    problem: Problem | None
    node_problems: dict[str, Problem]
    # The uid and generation of each Node that went into the plan.
    considered: dict[str, tuple[str, int]]
    withheld: frozenset[str] = frozenset()  # Nodes whose edits wait for a suspension to end.
    schedules: dict[str, Schedule] = field(default_factory=dict)
    service_problems: dict[str, Problem] = field(default_factory=dict)
    broken_references: tuple[str, ...] = ()
    node_names: frozenset[str] = frozenset()  # Of its members, and the Nodes that are to join.
    trust_bundle: str | None = None
    quorum: Verdict | None = None
    state: str = ""
    canaries: tuple[str, ...] | None = None  # Set while a change is on trial.
    deadlines: tuple[datetime | None, ...] = ()

    def unknown_nodes(self, spec: references.Spec) -> Problem | None:
        return references.as_problem(references.to_nodes(spec, self.node_names))

    @property
    def recheck(self) -> datetime | None:
        """When time alone will change the plan."""
        parts = (*self.schedules.values(), self.quorum)
        return min(
            filter(None, (*(part.recheck for part in parts if part), *self.deadlines)), default=None
        )
