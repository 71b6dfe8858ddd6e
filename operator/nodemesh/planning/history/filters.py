"""Chooses the entries that a user asks for."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from nodemesh.api.base import Resource
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.job import NodeJob
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.errors import NodemeshError
from nodemesh.planning.history.entries import Entry
from nodemesh.protocol.forecast import Effect

_MODELS: dict[str, type[Resource]] = {
    "cluster": NodeCluster,
    "node": Node,
    "service": NodeService,
    "job": NodeJob,
    "deployment": HostDeployment,
}
_KINDS = {"secret": "Secret", "configmap": "ConfigMap"} | {
    name.removesuffix("s"): model.__name__
    for word, model in _MODELS.items()
    for name in (word, model.plural, *model.short_names)
}
_EFFECTS_ON_SERVICES = {"pull", "hook", "start", "replace", "drain", "stop", "volume"}
_EFFECTS_ON_SERVICES |= {"site", "publish", "mtls"}


class Subject(NamedTuple):
    kind: str
    name: str

    def is_affected_by(self, effect: Effect) -> bool:
        if self.kind == "Node":
            return self.name in effect.hosts
        kinds = {"NodeService": _EFFECTS_ON_SERVICES, "NodeJob": {"job"}}.get(self.kind, set())
        return effect.kind in kinds and effect.subject.partition("/")[0] == self.name


def parse_subject(text: str) -> Subject:
    """Take KIND/NAME, with the kind in any of the forms that kubectl takes or prints."""
    word, _, name = text.partition("/")
    kind = _KINDS.get(word.lower().partition(".")[0].removesuffix("s"))
    if not (kind and name):
        raise NodemeshError(
            f"{text!r} names no object; give KIND/NAME, where KIND is one of "
            f"{', '.join(_MODELS)}, secret or configmap"
        )
    return Subject(kind, name)


@dataclass(frozen=True)
class Filter:
    cluster: str | None = None
    subject: Subject | None = None
    start: datetime | None = None
    only_edits: bool = False
    manager: str | None = None
    only_warnings: bool = False
    revision: int | None = None

    def matches(self, entry: Entry) -> bool:
        return (
            self.cluster in (None, entry.cluster)
            and self.revision in (None, entry.revision)
            and (self.start is None or entry.time >= self.start)
            and (not self.only_edits or bool(entry.edits))
            and (not self.only_warnings or entry.warning)
            and self.manager in (None, *(edit.manager for edit in entry.edits))
            and self._concerns(entry)
        )

    def _concerns(self, entry: Entry) -> bool:
        named = [(entry.kind, entry.name), *((edit.kind, edit.name) for edit in entry.edits)]
        subject = self.subject
        return (
            subject is None or subject in named or any(map(subject.is_affected_by, entry.effects))
        )
