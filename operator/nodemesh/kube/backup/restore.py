"""Writes a backup into a Kubernetes cluster, while no operator may lead."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import TypeVar

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError, some
from nodemesh.kube import preflight
from nodemesh.kube.backup import changes
from nodemesh.kube.backup.archive import Backup
from nodemesh.kube.backup.changes import Change
from nodemesh.kube.backup.contents import NODES, Stored, name_of, read_stored
from nodemesh.kube.backup.reservation import Reservation
from nodemesh.kube.client import CONCURRENT_WRITES, Api, ApiError, Body, ConflictError, Kind
from nodemesh.protocol import codec

T = TypeVar("T")

_NAMESPACES = Kind("v1", "namespaces")


class _InUseError(NodemeshError):
    """The records that a restore would replace are those of running hosts."""


async def _each(items: Sequence[T], work: Callable[[T], Awaitable[object]]) -> None:
    async def work_through(first: int) -> None:
        for item in islice(items, first, None, CONCURRENT_WRITES):
            await work(item)

    await asyncio.gather(*map(work_through, range(CONCURRENT_WRITES)))


class Restore:
    """`api.namespace` is the operator's. `say` tells the user of each step."""

    def __init__(self, api: Api, backup: Backup, say: Callable[[str], None]) -> None:
        self._api, self._backup, self._say = api, backup, say

    async def missing_keys(self) -> None:
        """This replaces nothing, so the operator may go on."""
        keys = changes.to_keys(self._backup, await read_stored(self._api))
        missing = [change for change in keys if change.old is None]
        await _each(missing, self._write)
        self._say(f"restored {some([c.name for c in missing])}" if missing else "no key is missing")

    async def everything(self, *, overwrite: bool) -> None:
        api = self._api
        reservation = Reservation(api, codec.digest(self._backup, 16))
        resumed = await reservation.is_held()
        nodes = await self._missing_nodes()
        stored = await read_stored(api)
        planned = self._plan(stored, overwrite or resumed)
        if changes.keeps_other_authority(self._backup, stored):
            self._say(
                f"warning: your Secret {name_of(self._backup.authority)} differs from the backup's "
                "and is kept; if hosts do not connect, delete it and restore with --missing-keys"
            )
        if not (planned or nodes or resumed):
            self._say("all of the backup is there already")
            return
        for namespace in sorted({api.namespace, *(n["metadata"]["namespace"] for n in nodes)}):
            await self._create_namespace(namespace)
        self._say("no operator leads until this has ended; if it is interrupted, run it again")
        await reservation.take(lambda: self._say("waiting for the operator to stand by"))
        try:
            await self._write_all(reservation, nodes, overwrite or resumed)
        except ApiError as error:
            raise NodemeshError(
                f"{error}; the operator stands by until you run this restore again"
            ) from None

    async def _write_all(
        self, reservation: Reservation, nodes: list[Body], may_replace: bool
    ) -> None:
        stored = await read_stored(self._api)  # The operator may have written since.
        try:
            planned = self._plan(stored, may_replace)
        except _InUseError:
            await reservation.release()
            raise
        # An operator that starts now must find the authority before it finds a node's record.
        for change in planned[:1]:
            await self._write(change)
        await _each(planned[1:], self._write)
        await _each(nodes, self._create_node)
        await reservation.release()
        if replaced := [change.name for change in planned if change.old]:
            self._say(f"replaced or removed what the operator had stored: {some(replaced, 3)}")
        self._say("restored; an operator that is installed takes over now")

    def _plan(self, stored: Stored, may_replace: bool) -> list[Change]:
        planned = changes.to_keys(self._backup, stored) + changes.to_records(self._backup, stored)
        # Even what is only missing may have been removed on purpose, as a retired host's record.
        if planned and changes.has_hosts(stored.records.values()) and not may_replace:
            raise _InUseError(
                "hosts are enrolled with this operator, and its records or keys differ from the "
                f"backup's and may be newer ({some([change.name for change in planned], 3)}); "
                "nothing was changed. Pass --missing-keys to get back only a lost key, or "
                "--overwrite to go back to the backup"
            )
        return planned

    async def _missing_nodes(self) -> list[Body]:
        """A Node that exists is the user's, and stays as it is."""
        wanted = {Key(n["metadata"]["namespace"], name_of(n)): n for n in self._backup.nodes}
        if wanted:
            await preflight.check_crds(self._api)
        for namespace in {key.namespace for key in wanted}:
            async for node in self._api.list(NODES, namespace):
                wanted.pop(Key(namespace, name_of(node)), None)
        return list(wanted.values())

    async def _create_namespace(self, name: str) -> None:
        if await self._api.get(_NAMESPACES, Key("", name)) is None:
            await self._api.create(_NAMESPACES, {"metadata": {"name": name}})

    async def _create_node(self, node: Body) -> None:
        with contextlib.suppress(ConflictError):
            await self._api.create(NODES, node)

    async def _write(self, change: Change) -> None:
        key = Key(self._api.namespace, change.name)
        version = (
            {"resourceVersion": change.old["metadata"]["resourceVersion"]} if change.old else {}
        )
        if change.new is None:
            await self._api.delete(change.kind, key, **version)
        else:
            metadata = change.new["metadata"] | key._asdict() | version
            await self._api.save(change.kind, change.new | {"metadata": metadata})
