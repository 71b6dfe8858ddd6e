"""The entries of a namespace's history, and which of them are kept."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from nodemesh.api.base import Resource
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value
from nodemesh.protocol.forecast import Effect

# Edits have room of their own, so nothing else can push one out.
MAX_EDIT_BYTES = 512 * 1024
MAX_OTHER_BYTES = 256 * 1024


class Edit(Value):
    """A user's change to one object. It holds the names of fields, and never their values."""

    verb: str  # "created", "edited" or "deleted"
    kind: str
    name: str
    manager: str | None = None  # Kubernetes names none for a deletion.
    fields: tuple[str, ...] = ()


class Entry(Value):
    time: Annotated[datetime, Meta(tz=True)]
    cluster: str | None
    kind: str
    name: str
    reason: str
    message: str
    warning: bool = False
    repeats: int = 0  # How often it came before, with nothing else on its object in between.
    edits: tuple[Edit, ...] = ()
    revision: int | None = None
    effects: tuple[Effect, ...] = ()


def entry(subject: Resource, now: datetime, reason: str, message: str) -> Entry:
    name = subject.metadata.name
    cluster = getattr(subject.spec, "cluster", name)  # A NodeCluster belongs to itself.
    return Entry(now, cluster, type(subject).__name__, name, reason, message)


def _merge_repeats(entries: Iterable[Entry]) -> list[Entry]:
    merged: dict[int, Entry] = {}
    latest: dict[tuple[str, str], int] = {}
    for index, new in enumerate(entries):
        earlier = latest.get((new.kind, new.name), -1)
        old = merged.get(earlier)
        same = old and not new.edits and (old.reason, old.message) == (new.reason, new.message)
        repeats = new.repeats + (merged.pop(earlier).repeats + 1 if same else 0)
        merged[index], latest[new.kind, new.name] = replace(new, repeats=repeats), index
    return list(merged.values())


def _sort_of(found: Entry) -> tuple[str | None, ...]:
    source = (found.edits[0].kind, found.edits[0].manager) if found.edits else ()
    return found.cluster, found.kind, found.reason, *source


def _fit(entries: Sequence[Entry], room: int) -> list[Entry]:
    """The sort of entry that takes the most room loses its oldest, until all fit."""
    sizes = [len(codec.encode(found)) + len(",") for found in entries]
    sorts: defaultdict[object, deque[int]] = defaultdict(deque)
    for index, found in enumerate(entries):
        sorts[_sort_of(found)].append(index)
    largest = [(-sum(sizes[i] for i in sort), sort) for sort in sorts.values()]
    heapq.heapify(largest)
    excess = sum(sizes) - room
    while excess > 0:
        negated_size, sort = heapq.heappop(largest)
        freed = sizes[sort.popleft()]
        excess -= freed
        if sort:
            heapq.heappush(largest, (negated_size + freed, sort))
    return [entries[index] for sort in sorts.values() for index in sort]


def bounded(entries: Iterable[Entry]) -> list[Entry]:
    """What is kept of these, oldest first. An entry that is given twice counts once."""
    merged = _merge_repeats(sorted(dict.fromkeys(entries), key=lambda found: found.time))
    edits = _fit([found for found in merged if found.edits], MAX_EDIT_BYTES)
    others = _fit([found for found in merged if not found.edits], MAX_OTHER_BYTES)
    return sorted(edits + others, key=lambda found: found.time)
