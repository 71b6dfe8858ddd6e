"""A map of namespaced objects that can also be read by group, such as Nodes by cluster."""

from collections.abc import Callable
from typing import Generic, TypeVar

from nodemesh.api.base import Key

T = TypeVar("T")


class Index(Generic[T]):
    def __init__(self, group_by: Callable[[T], str | None] | None = None) -> None:
        self.listeners: list[Callable[[Key, T | None, T | None], None]] = []
        self._group_by = group_by or (lambda _: None)
        self._entries: dict[Key, T] = {}
        self._groups: dict[Key, dict[str, T]] = {}

    def get(self, key: Key) -> T | None:
        return self._entries.get(key)

    def items(self) -> list[tuple[Key, T]]:
        return list(self._entries.items())

    def group(self, key: Key) -> dict[str, T]:
        """The entries, by name, that `group_by` puts under this name in this namespace."""
        return dict(self._groups.get(key, {}))

    def groups_of(self, key: Key, *versions: T | None) -> set[Key]:
        """The groups that these versions of the entry with this key fall under."""
        names = (self._group_by(version) for version in versions if version is not None)
        return {key.sibling(name) for name in names if name}

    def announce_all(self) -> None:
        """Call the listeners for every entry, as if it were new."""
        for key in list(self._entries):
            self._set(key, self._entries[key])

    def _set(self, key: Key, new: T | None) -> None:
        old = self._entries.pop(key, None)
        if old is not None and (name := self._group_by(old)):
            group = self._groups[key.sibling(name)]
            del group[key.name]
            if not group:
                del self._groups[key.sibling(name)]
        if new is not None:
            self._entries[key] = new
            if name := self._group_by(new):
                self._groups.setdefault(key.sibling(name), {})[key.name] = new
        for listener in self.listeners:
            listener(key, old, new)
