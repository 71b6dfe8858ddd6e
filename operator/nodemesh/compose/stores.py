"""The ConfigMaps and Secrets that an import makes."""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from nodemesh.api.program import EXPOSE_LABEL
from nodemesh.compose import naming
from nodemesh.compose.reading.nodes import Node, Notes

Kind = Literal["ConfigMap", "Secret"]

MAX_BYTES = 1_000_000  # Kubernetes allows 1 MiB.
_MAX_TOTAL_BYTES = 16 * 2**20
# `kubectl apply` copies an object into an annotation, which holds 256 KiB.
_MAX_APPLIED_BYTES = 250_000
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def as_text(content: bytes) -> str | None:
    """Return None for a binary file."""
    text = content.decode(errors="replace")
    return text if text.encode() == content and not _CONTROL.search(text) else None


@dataclass(frozen=True)
class Store:
    kind: Kind
    name: str
    data: dict[str, bytes] | None  # None if the user must create it.
    origin: Node

    def document(self, labels: dict[str, str]) -> dict[str, Any]:
        fields = ("stringData", "data") if self.kind == "Secret" else ("data", "binaryData")
        metadata = {"name": self.name, "labels": labels | {EXPOSE_LABEL: "true"}}
        body: dict[str, Any] = {"apiVersion": "v1", "kind": self.kind, "metadata": metadata}
        for key, content in (self.data or {}).items():
            if (text := as_text(content)) is None:
                body.setdefault(fields[1], {})[key] = base64.b64encode(content).decode()
            else:
                body.setdefault(fields[0], {})[key] = text
        return body


class Stores:
    def __init__(self, project: str, notes: Notes) -> None:
        self._prefix, self._notes = naming.prefix(project), notes
        self._names: dict[object, str] = {}
        self._size = 0
        self.by_name: dict[str, Store] = {}

    def add(self, kind: Kind, stem: str, data: dict[str, bytes] | None, origin: Node) -> str:
        """Return its name. What several services mount is stored once."""
        identity = (kind, stem, data and tuple(data.items()))
        if identity not in self._names:
            name = self._names[identity] = naming.unique(self._prefix + stem, self.by_name)
            store = self.by_name[name] = Store(kind, name, data, origin)
            self._check_size(store)
        return self._names[identity]

    def expect(self, kind: Kind, stem: str, origin: Node, why: str, contents: str) -> str:
        """Name one that the user must create. `contents` is the flag for kubectl."""
        name = self.add(kind, stem, None, origin)
        create = "secret generic" if kind == "Secret" else "configmap"
        self._notes.add(
            origin,
            f"{why}, so make its {kind} yourself: `kubectl create {create} {name} {contents} && "
            f"kubectl label {kind.lower()} {name} {EXPOSE_LABEL}=true`",
        )
        return name

    def _check_size(self, store: Store) -> None:
        size = sum(map(len, (store.data or {}).values()))
        self._size += size
        if size > MAX_BYTES:
            raise store.origin.error(f"holds over 1 MB, too much for a {store.kind}; split it")
        if self._size > _MAX_TOTAL_BYTES:
            raise store.origin.error("brings the files above 16 MiB; put large ones in the images")
        encoded = json.dumps(store.document({}))
        # kubectl writes each of these characters as six.
        if len(encoded) + 5 * sum(map(encoded.count, "<>&")) > _MAX_APPLIED_BYTES:
            advice = "use `kubectl apply --server-side`"
            self._notes.add(store.origin, f"is too large for a plain `kubectl apply`; {advice}")
