"""Follows which peers each node fails to see, and for how long."""

import time
from collections.abc import Callable
from typing import NamedTuple

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.world import World
from nodemesh.planning.network import discovery
from nodemesh.protocol.report import Liveness

# Longer than the heartbeat takes to expose a dead host, whose peers must not get the blame.
PATIENCE = 20


class Doubt(NamedTuple):
    missed: list[str]
    deadline: float  # On the monotonic clock.


class Lookout:
    def __init__(self, world: World, wake: Callable[[Key], None]) -> None:
        self._world = world
        self._wake = wake
        self._since: dict[Key, dict[str, float]] = {}
        self._watching: dict[Key, frozenset[str]] = {}

    def doubt(self, key: Key, cluster: str) -> Doubt | None:
        """Judge a node that has applied the desired revision."""
        session = self._world.session(key)
        liveness = session.report.liveness if session else None
        missed = discovery.doubts(
            liveness, lambda peer: self._liveness_of(key.sibling(peer), cluster)
        )
        before, now = self._since.get(key, {}), time.monotonic()
        self.forget(key)
        if liveness and liveness.missing:
            self._watching[key] = frozenset(liveness.missing)
        if not missed:
            return None
        since = self._since[key] = {name: before.get(name, now) for name in missed}
        return Doubt(missed, min(since.values()) + PATIENCE)

    def forget(self, key: Key) -> None:
        self._since.pop(key, None)
        self._watching.pop(key, None)

    def peer_changed(self, peer: Key) -> None:
        for key, missing in self._watching.items():
            if peer.name in missing and key.namespace == peer.namespace:
                self._wake(key)

    def _liveness_of(self, peer: Key, cluster: str) -> Liveness | None:
        session, member = self._world.session(peer), self._world.records.nodes[peer].membership
        counts = member and member.cluster == cluster and not member.traits.maintenance
        return session.report.liveness if session and counts else None
