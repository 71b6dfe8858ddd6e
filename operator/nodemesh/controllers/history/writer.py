"""Adds entries to each namespace's history, many at a time. Nothing ever waits for it."""

import asyncio
import contextlib
from collections import defaultdict

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.planning import compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.kube import history
from nodemesh.kube.client import CONFIG_MAPS, RETRY_REFUSED, ApiError, NotFoundError, RefusedError
from nodemesh.planning.history.entries import Entry, bounded

_PAUSE = 2
_LAST_WRITE_SECONDS = 2
# Past this many, the entries that wait are cut down as the stored ones are.
_MAX_WAITING = 20_000


class HistoryWriter:
    def __init__(self, store: Store) -> None:
        self.loop = ReconcileLoop("history", self._write, pause=lambda _: _PAUSE)
        self._store = store
        self._waiting: defaultdict[Key, list[Entry]] = defaultdict(list)
        self._refusals: dict[Key, str] = {}

    def add(self, namespace: str, entry: Entry) -> None:
        key = history.location(namespace)
        self._waiting[key].append(entry)
        if len(self._waiting[key]) > _MAX_WAITING:
            self._waiting[key] = bounded(self._waiting[key])
        self.loop.wake(key)

    async def close(self) -> None:
        """Write what waits, if that can be done quickly."""
        self.loop.close()
        await asyncio.sleep(0)  # A write that was under way puts its entries back.
        writes = asyncio.gather(*map(self._write, list(self._waiting)), return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(writes, _LAST_WRITE_SECONDS)

    async def _write(self, key: Key) -> float | None:
        api, entries = self._store.api, self._waiting.pop(key, [])
        try:
            if entries:
                stored = await api.get(CONFIG_MAPS, key)
                await api.save(CONFIG_MAPS, await compute(history.extended, key, stored, entries))
            entries = []
        except NodemeshError as error:
            if isinstance(error, ApiError) and not isinstance(error, RefusedError | NotFoundError):
                raise
            if self._report(key, str(error)):
                return RETRY_REFUSED
            entries = []
        finally:
            if entries:
                self._waiting[key][:0] = entries
        self._refusals.pop(key, None)
        return None

    def _report(self, key: Key, cause: str) -> bool:
        """Return whether the namespace still has a cluster. If not, it is likely being deleted."""
        store = self._store
        clusters = [c for k, c in store.clusters.items() if k.namespace == key.namespace]
        if self._refusals.get(key) != cause:
            self._refusals[key] = cause
            for cluster in (found for found in clusters if not found.deleting):
                store.events.warning(cluster, "HistoryNotWritten", cause)
        return bool(clusters)
