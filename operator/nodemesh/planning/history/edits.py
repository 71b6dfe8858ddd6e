"""Tells what an edit changed in an object, and which field manager made it."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from nodemesh import mergepatch
from nodemesh.api.base import GROUP, Resource
from nodemesh.api.node import Node
from nodemesh.errors import one_line, some
from nodemesh.mergepatch import Document
from nodemesh.planning.history.entries import Edit

# An object's `metadata.managedFields`.
Managers = Sequence[Mapping[str, Any]]
# Each manager, with the time of its last change.
Stamps = Set[tuple[str, str]]
Path = tuple[str, ...]

_LISTED_FIELDS = 8
_NAMED_DEPTH = 3


def _editable(found: Resource) -> Document:
    """Of the metadata, only what the operator acts on."""
    meta = found.metadata
    ours = {key: value for key, value in meta.annotations.items() if key.startswith(f"{GROUP}/")}
    labels = meta.labels if isinstance(found, Node) else {}
    return {"spec": found.spec.document(), "metadata": {"labels": labels, "annotations": ours}}


def _changes(patch: Document) -> Iterator[tuple[Path, Any]]:
    for key, value in sorted(patch.items()):
        below = _changes(value) if isinstance(value, dict) and value else [((), value)]
        yield from (((key, *rest), new) for rest, new in below)


def _owns(manager: Mapping[str, Any], path: Path) -> bool:
    fields = manager.get("fieldsV1", {})
    for key in path:
        if f"f:{key}" not in fields:
            return False
        if not (fields := fields[f"f:{key}"]):
            break  # It owns all that lies below.
    return True


def _stamp(manager: Mapping[str, Any]) -> tuple[str, str]:
    return manager.get("manager", ""), manager.get("time", "")


def _editors(managers: Managers) -> Managers:
    paths = (("spec",), ("metadata", "labels"), ("metadata", "annotations"))
    return [manager for manager in managers if any(_owns(manager, path) for path in paths)]


def stamps(managers: Managers) -> Stamps:
    return frozenset(map(_stamp, _editors(managers)))


def _newest(managers: Managers) -> str | None:
    return one_line(max(managers, key=lambda m: _stamp(m)[1])["manager"], 60) if managers else None


def _author(managers: Managers, paths: Sequence[Path], earlier: Stamps) -> str | None:
    """Whoever sets a field owns it. A removed one has no owner, so then a new stamp must tell."""
    owners = [m for m in _editors(managers) if any(_owns(m, path) for path in paths)]
    active = [m for m in _editors(managers) if _stamp(m) not in earlier]
    return _newest([m for m in owners if m in active] or owners or active)


def is_touched(old: Resource, new: Resource) -> bool:
    """A quick test, which a write of the status does not pass."""
    was, now = old.metadata, new.metadata
    return (was.generation, was.labels, was.annotations) != (
        now.generation,
        now.labels,
        now.annotations,
    )


def deletion(found: Resource) -> Edit:
    return Edit("deleted", type(found).__name__, found.metadata.name)


def first_seen(found: Resource, managers: Managers) -> Edit | None:
    """An object that is new, or that was edited while no operator ran."""
    seen, kind, name = found.status.observed_generation, type(found).__name__, found.metadata.name
    if found.deleting or seen == found.metadata.generation:
        return None
    owners = [manager for manager in managers if _owns(manager, ("spec",))]
    return Edit("created" if seen < 0 else "edited", kind, name, _newest(owners))


def between(old: Resource, new: Resource, managers: Managers, earlier: Stamps) -> Edit | None:
    if new.deleting:
        return None if old.deleting else deletion(new)
    if not (changes := dict(_changes(mergepatch.diff(_editable(old), _editable(new))))):
        return None
    names = dict.fromkeys(one_line(".".join(path[:_NAMED_DEPTH]), 80) for path in changes)
    # An object's creator owns its empty lists and maps, whoever has emptied them.
    paths = [path for path, value in changes.items() if value not in (None, [])]
    author, fields = _author(managers, paths, earlier), tuple(names)[:_LISTED_FIELDS]
    return Edit("edited", type(new).__name__, new.metadata.name, author, fields)


def in_words(edit: Edit) -> str:
    by = f" by {edit.manager}" if edit.manager else ""
    fields = f" ({some(list(edit.fields), 4)})" if edit.fields else ""
    return f"{edit.kind} {edit.name} was {edit.verb}{by}{fields}"
