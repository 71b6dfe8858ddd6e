"""Describes a revision: the edits or observations that caused it, and what it changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.base import Resource
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.job import NodeJob
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.errors import one_line
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.history import causes
from nodemesh.planning.history.edits import in_words
from nodemesh.planning.history.entries import Edit, Entry, entry
from nodemesh.planning.jobs import changes as jobs
from nodemesh.planning.preview import steps
from nodemesh.planning.services import record as services
from nodemesh.protocol.forecast import Effect

_LISTED_EDITS, _LISTED_CAUSES, _LISTED_EFFECTS, _LISTED_HOSTS = 10, 3, 20, 10


@dataclass(frozen=True)
class Revision:
    cluster: NodeCluster
    time: datetime
    before: Plan | None  # None if this operator did not plan the revision before it.
    after: Plan
    edits: list[Edit]


def takes_in(plan: Plan, edit: Edit, edited: Resource) -> bool:
    """Whether the plan was made with this edit."""
    name, deleted = edit.name, edit.verb == "deleted"
    if isinstance(edited, NodeService):
        service = plan.basis.sources.services.get(name)
        if service is None or service.deleting:
            return deleted
        return not deleted and services.holds_spec(service, edited)
    if isinstance(edited, NodeJob):
        job = plan.basis.sources.jobs.get(name)
        if job is None or job.deleted:
            return deleted
        return not deleted and jobs.holds_spec(job, edited)
    if isinstance(edited, Node) and (deleted or edited.spec.cluster != plan.basis.sources.name):
        return name not in plan.node_names
    read = plan.basis.resource_versions.get(edited.metadata.uid)
    return (
        deleted if read is None else not deleted and read >= int(edited.metadata.resource_version)
    )


def _shortened(effect: Effect) -> Effect:
    more = effect.more_hosts + len(effect.hosts[_LISTED_HOSTS:])
    text = one_line(effect.text, 300)
    return replace(effect, text=text, hosts=effect.hosts[:_LISTED_HOSTS], more_hosts=more)


def _effects(revision: Revision) -> Iterator[Effect]:
    if revision.before is None and revision.after.basis.revision:
        yield Effect("unknown", "", "not known, since the operator has restarted")
        return
    found = steps.of_revision(revision.before, revision.after, revision.time)
    found.sort(key=lambda effect: not effect.warning)
    yield from map(_shortened, found[:_LISTED_EFFECTS])
    if left_out := len(found[_LISTED_EFFECTS:]):
        yield Effect("more", "", f"and {left_out} more changes")


def describe(revision: Revision) -> Entry:
    before, after, edits = revision.before, revision.after, list(dict.fromkeys(revision.edits))
    observed: list[str] = []
    if before:
        edited = {(edit.kind, edit.name) for edit in edits}
        edits += causes.edited_secrets(before, after)
        observed = list(causes.observed(before, after, edited))
    reasons = [*map(in_words, edits[:_LISTED_CAUSES]), *observed][:_LISTED_CAUSES]
    if more := len(edits) + len(observed) - len(reasons):
        reasons.append(f"{more} more")
    number = after.desired.position.revision
    message = f"revision {number}" + (f", after {' and '.join(reasons)}" if reasons else "")
    return replace(
        entry(revision.cluster, revision.time, "NewRevision", one_line(message, 600)),
        edits=tuple(edits[:_LISTED_EDITS]),
        revision=number,
        effects=tuple(_effects(revision)),
    )


def with_effects(described: Entry) -> str:
    return f"{described.message}. Changes: {'; '.join(effect.line for effect in described.effects)}"
