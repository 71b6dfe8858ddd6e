"""Durable records: one ConfigMap each, in the operator's namespace."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from nodemesh.api.base import GROUP, Key
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import (
    CONCURRENT_WRITES,
    CONFIG_MAPS,
    Api,
    ApiError,
    Body,
    ConflictError,
    NotFoundError,
)
from nodemesh.kube.index import Index
from nodemesh.planning.core.records import (
    ClusterRecord,
    DeploymentRecord,
    NodeRecord,
    ServiceRecord,
    TokenRecord,
)
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

log = logging.getLogger(__name__)

V = TypeVar("V", bound=Value)

FORMAT_VERSION = 1
RECORD_LABEL = f"{GROUP}/record"
_FILE = "record.json"


class _Stored(Value):
    version: int
    namespace: str
    name: str
    record: dict[str, Any]


class Table(Index[V]):
    """Records of one type. The blank record stands for none, and is never stored."""

    def __init__(
        self, api: Api, label: str, blank: V, group_by: Callable[[V], str | None] | None = None
    ) -> None:
        super().__init__(group_by)
        self._api = api
        self._label = label
        self._blank = blank
        self._writes = asyncio.Semaphore(CONCURRENT_WRITES)
        self._versions: dict[Key, str] = {}
        self._locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()

    def __getitem__(self, key: Key) -> V:
        return self.get(key) or self._blank

    async def load(self) -> None:
        selector = f"{RECORD_LABEL}={self._label}"
        async for body in self._api.list(CONFIG_MAPS, self._api.namespace, labelSelector=selector):
            self._remember(self._read(body)[0], body)

    async def update(self, key: Key, change: Callable[[V], V]) -> V:
        """Store `change(current)`, and return it once it is durable.

        A write whose fate is unknown is followed up until it is known, so memory never lags
        behind what is stored. `change` may therefore run more than once.
        """
        async with self._locks.setdefault(key, asyncio.Lock()):
            stale = False
            while True:
                try:
                    if stale:
                        self._remember(key, await self._api.get(CONFIG_MAPS, self._location(key)))
                    new = change(self[key])
                    if new != self[key]:
                        async with self._writes:
                            self._remember(key, await self._write(key, new))
                    return new
                except (ConflictError, NotFoundError):
                    await asyncio.sleep(1 if stale else 0)
                except ApiError as error:
                    if not error.transient:
                        raise
                    log.warning("cannot record %s %s yet: %s", self._label, key, error)
                    await asyncio.sleep(1)
                stale = True

    async def put(self, key: Key, record: V) -> None:
        """For a record that has one writer."""
        await self.update(key, lambda _: record)

    async def update_all(self, changes: Mapping[Key, Callable[[V], V]]) -> None:
        """Write records side by side, and let none be in flight when this returns."""
        writes = (self.update(key, change) for key, change in changes.items())
        for result in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    def _location(self, key: Key) -> Key:
        digest = hashlib.sha256(str(key).encode()).hexdigest()[:16]
        return Key(self._api.namespace, f"{self._label}.{key.namespace}.{key.name}.{digest}")

    async def _write(self, key: Key, record: V) -> Body | None:
        location = self._location(key)
        version = {"resourceVersion": self._versions[key]} if key in self._versions else {}
        if record == self._blank:
            with contextlib.suppress(NotFoundError):
                await self._api.delete(CONFIG_MAPS, location, **version)
            return None
        stored = _Stored(FORMAT_VERSION, key.namespace, key.name, codec.to_document(record))
        body: Body = {
            "metadata": {**location._asdict(), **version, "labels": {RECORD_LABEL: self._label}},
            "data": {_FILE: codec.encode(stored).decode()},
        }
        if version:
            with contextlib.suppress(NotFoundError):
                return await self._api.save(CONFIG_MAPS, body)
            log.warning("the ConfigMap %s was deleted, and is made again", location)
            del body["metadata"]["resourceVersion"]
        return await self._api.create(CONFIG_MAPS, body)

    def _read(self, body: Body) -> tuple[Key, V]:
        try:
            text = body.get("data", {}).get(_FILE, "")
            stored = codec.decode_stored(text, _Stored, FORMAT_VERSION)
            record = codec.from_document(stored.record, type(self._blank))
        except NodemeshError as error:
            remedy = "; restore it from a backup" if isinstance(error, codec.MalformedError) else ""
            where = f"{self._api.namespace}/{body['metadata']['name']}"
            raise NodemeshError(f"cannot read the ConfigMap {where}: {error}{remedy}") from None
        return Key(stored.namespace, stored.name), record

    def _remember(self, key: Key, body: Body | None) -> None:
        if body is None:
            self._versions.pop(key, None)
            self._set(key, None)
        else:
            self._versions[key] = body["metadata"]["resourceVersion"]
            self._set(key, self._read(body)[1])


class Records:
    def __init__(self, api: Api) -> None:
        self.nodes = Table(api, "node", NodeRecord(), lambda record: record.cluster)
        self.clusters = Table(api, "cluster", ClusterRecord())
        self.services = Table(api, "service", ServiceRecord(), lambda record: record.cluster)
        self.deployments = Table(api, "deployment", DeploymentRecord(), lambda r: r.cluster)
        self.tokens = Table(api, "token", TokenRecord())

    async def load(self) -> None:
        await self.nodes.load()
        await self.clusters.load()
        await self.services.load()
        await self.deployments.load()
        await self.tokens.load()
