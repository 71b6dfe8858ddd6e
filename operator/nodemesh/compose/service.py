"""A Compose service on its way to being a NodeService or a NodeJob."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from nodemesh.api.base import Model
from nodemesh.api.crds import Schema, schema_of
from nodemesh.api.job import NodeJob, NodeJobSpec
from nodemesh.api.service import NodeService, NodeServiceSpec
from nodemesh.compose.reading.nodes import Node, Notes
from nodemesh.compose.reading.project import Project
from nodemesh.compose.stores import Stores
from nodemesh.manifests.faults import dotted
from nodemesh.manifests.validation import Validation

Json = dict[str, Any]


@dataclass
class Shared:
    """What the services of one import have in common."""

    project: Project
    image_prefix: str | None
    stores: Stores
    # The first service that asked for each of these.
    published: dict[tuple[str, int], str] = field(default_factory=dict)
    volumes: dict[str, str] = field(default_factory=dict)
    confidential: set[Node] = field(default_factory=set)  # The values that went into Secrets.


@cache
def _schema(job: bool) -> Schema:
    schema: Schema = schema_of(NodeJob if job else NodeService)["properties"]["spec"]
    return schema


def _add(spec: Json, fields: Json) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _add(spec.setdefault(key, {}), value)
        else:
            spec[key] = value


@dataclass
class Service:
    key: str  # Its name in the Compose file.
    name: str
    node: Node
    is_job: bool
    shared: Shared
    spec: Json = field(default_factory=dict)

    @property
    def notes(self) -> Notes:
        return self.shared.project.notes

    @property
    def has_many(self) -> bool:
        """Whether it runs several instances."""
        return bool(self.spec.get("replicas", 1) > 1 or self.spec.get("everyNode"))

    @property
    def writable_volumes(self) -> list[Json]:
        """Its kept volumes and host paths, but for those that are read-only."""
        volumes = self.spec.get("volumes", ())
        return [each for each in volumes if not each.keys() & {"readOnly", "configMap", "secret"}]

    def stored(self) -> Iterator[tuple[str, str | None]]:
        """Each ConfigMap and Secret that it uses, with the key if it uses only one."""
        for entry in self.spec.get("envFrom", ()):
            yield entry["secretRef"]["name"], None
        for volume in self.spec.get("volumes", ()):
            if name := volume.get("configMap") or volume.get("secret"):
                yield name, volume.get("key")

    def refusal(self, fields: Json) -> str | None:
        """Why the API would not take these fields."""
        kind: type[Model] = NodeJobSpec if self.is_job else NodeServiceSpec
        validation = Validation({"cluster": "any", "image": "any", **fields}, _schema(self.is_job))
        validation.build(kind)
        return next((f"{dotted(path)} {message}" for path, message in validation.faults), None)

    def put(self, origin: Node, **fields: Any) -> bool:
        """Set fields of the spec, or say at `origin` why the API would not take them."""
        if why := self.refusal(fields):
            self.notes.leave_out(origin, f"in nodemesh, {why}")
        else:
            _add(self.spec, fields)
        return not why

    def room(self, listing: str) -> int:
        """How many more entries a list of the spec can take."""
        most: int = _schema(self.is_job)["properties"][listing]["maxItems"]
        return most - len(self.spec.get(listing, ()))

    def append(self, origin: Node, listing: str, entry: object) -> bool:
        if not self.room(listing):
            most = len(self.spec[listing])
            why = f"a spec holds at most {most} entries in `{listing}`; make do with fewer"
        elif refusal := self.refusal({listing: [entry]}):
            why = f"in nodemesh, {refusal.replace('[0]', '')}"
        else:
            self.spec.setdefault(listing, []).append(entry)
            return True
        self.notes.leave_out(origin, why)
        return False
