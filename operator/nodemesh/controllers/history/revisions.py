"""Gives each revision its Event and its entry, once its plan has gone to the hosts."""

from collections import defaultdict, deque
from datetime import UTC, datetime

from nodemesh.api.base import Key, Resource
from nodemesh.controllers.history.writer import HistoryWriter
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.planning import compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.history import revisions
from nodemesh.planning.history.entries import Edit
from nodemesh.planning.history.revisions import Revision

_EDITS_PER_OBJECT = 4

# An object's edits that no plan has taken in yet, each with the version that it made.
_Pending = deque[tuple[Edit, Resource]]


class Revisions:
    def __init__(self, store: Store, writer: HistoryWriter) -> None:
        self.loop = ReconcileLoop("revision", self._describe)
        self._store, self._writer = store, writer
        self._pending: defaultdict[Key, dict[tuple[str, str], _Pending]] = defaultdict(dict)
        self._latest: dict[Key, Plan] = {}  # The first plan of each cluster's present revision.
        self._undescribed: defaultdict[Key, deque[Revision]] = defaultdict(deque)

    def expect(self, cluster: Key, edit: Edit, edited: Resource) -> None:
        """The revision that takes this edit in is to name it."""
        subject, plan = (edit.kind, edit.name), self._latest.get(cluster)
        changes_nothing = revisions.takes_in(plan, edit, edited) if plan else edit.verb == "deleted"
        if changes_nothing:
            self._pending.get(cluster, {}).pop(subject, None)
        else:
            edits = self._pending[cluster].setdefault(subject, deque(maxlen=_EDITS_PER_OBJECT))
            edits.append((edit, edited))

    def plan_changed(self, key: Key, _: Plan | None, plan: Plan | None) -> None:
        if plan is None:
            if self._latest.pop(key, None):
                self._pending.pop(key, None)
            return
        before, cluster = self._latest.get(key), self._store.clusters.get(key)
        edits = [] if plan.suspended else self._take_edits(key, plan)
        previous = before.desired.position.revision if before else plan.basis.revision
        is_new = plan.desired.position.revision != previous
        if is_new or before is None:
            self._latest[key] = plan
        if is_new and cluster:
            self._undescribed[key].append(Revision(cluster, datetime.now(UTC), before, plan, edits))
            self.loop.wake(key)

    def _take_edits(self, key: Key, plan: Plan) -> list[Edit]:
        pending, taken = self._pending.pop(key, {}), []
        for subject, edits in pending.items():
            planned = (n for n, each in enumerate(edits, 1) if revisions.takes_in(plan, *each))
            taken += [edits.popleft()[0] for _ in range(max(planned, default=0))]
            if edits:
                self._pending[key][subject] = edits
        return taken

    async def _describe(self, key: Key) -> None:
        while self._undescribed[key]:
            revision = self._undescribed[key].popleft()
            entry = await compute(revisions.describe, revision)
            self._writer.add(key.namespace, entry)
            message = revisions.with_effects(entry)
            self._store.events.revision(revision.cluster, message, edited=bool(entry.edits))
        del self._undescribed[key]
