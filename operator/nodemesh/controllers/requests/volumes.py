"""Lists and deletes kept volumes, and chooses the host for an export or an import."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.streams.destination import Destination, require_capability
from nodemesh.errors import NodemeshError, some
from nodemesh.kube.client import RefusedError
from nodemesh.planning.jobs.program import owner as owner_of_job
from nodemesh.planning.services import volumes
from nodemesh.protocol import codec, steps, streams
from nodemesh.protocol.messages import DeleteVolume, Done, ListVolumes, VolumesListed
from nodemesh.protocol.volumes import ListedVolume, VolumeFacts, VolumeOrder, VolumeQuery

log = logging.getLogger(__name__)

_REPORT_CHECKS = 60

# The service and name of each volume, by node.
Holdings = dict[str, set[tuple[str, str]]]


class VolumeRequests:
    """Each method is given a key in the user's namespace, and the command's arguments."""

    def __init__(self, store: Store, agents: Agents) -> None:
        self._store, self._agents = store, agents

    async def list_all(self, key: Key, arguments: str) -> list[ListedVolume]:
        query = codec.decode(arguments, VolumeQuery)
        holdings = self._holdings(key, query.service)
        rows = await asyncio.gather(
            *(self._list_node(key.sibling(node), held, query) for node, held in holdings.items())
        )
        everything = (row for of_node in rows for row in of_node)
        return sorted(everything, key=lambda row: (row.service, row.name, row.node))

    async def export(self, key: Key, arguments: str) -> Destination:
        order = _order(key, arguments)
        node = self._holder(key, order)
        activity = f"exports the volume {order.name}{' while it is live' if order.live else ''}"
        return Destination(node, streams.EXPORT_VOLUME, order, activity)

    async def import_(self, key: Key, arguments: str) -> Destination:
        order, service = _order(key, arguments), self._store.services.get(key)
        if service and order.name not in (declared := self._declared(key)):
            raise NodemeshError(
                f"{key.name} has no kept volume {order.name}; "
                + (f"it has {some(sorted(declared))}" if declared else "add it to its spec first")
            )
        holders = sorted(self._holdings(key, key.name))
        if order.node is None and len(holders) != 1:
            raise NodemeshError("name the node that is to have the volume, with --node")
        node = key.sibling(order.node or holders[0])
        if self._store.nodes.get(node) is None:
            raise NodemeshError(f"there is no Node {node}; see `nodemesh status`")
        record = None if self._reports(node, order) else partial(self._record_import, node, order)
        activity = f"imports the volume {order.name}"
        return Destination(node.name, streams.IMPORT_VOLUME, order, activity, record)

    async def _record_import(self, node: Key, order: VolumeOrder) -> None:
        """A service records its own volumes, but this one's service may not exist yet."""
        if await self._until(partial(self._reports, node, order)):
            add = partial(volumes.with_imported, node=node.name, name=order.name)
            try:
                await self._store.records.services.update(node.sibling(order.service), add)
            except RefusedError as error:
                log.warning("the volume %s on %s is not recorded yet: %s", order, node, error)

    async def delete(self, key: Key, arguments: str) -> str:
        order = _order(key, arguments)
        node = key.sibling(await self._listed_on(key, order) or self._holder(key, order))
        if not (order.forget or self._agents.session(node)):
            raise NodemeshError(
                f"the agent of {node.name} is not connected, so its files cannot be deleted; "
                "if the host is gone for good, pass --forget"
            )
        if not order.forget or self._serves_volumes(node):
            await self._delete_on_host(node, order)
        drop = partial(volumes.without_volume, node=node.name, name=order.name)
        await self._store.records.services.update(key, drop)
        done = f"{'forgot' if order.forget else 'deleted'} the volume {order} on {node.name}"
        if service := self._store.services.get(key):
            self._store.events.normal(service, "VolumeDeleted", done)
        else:
            log.info("in %s: %s", key.namespace, done)
        return done

    async def _listed_on(self, key: Key, order: VolumeOrder) -> str | None:
        """The named node, if its host lists the volume. One that was cut short is on no record."""
        if order.node is None or not self._serves_volumes(node := key.sibling(order.node)):
            return None
        rows = await self._list_node(node, set(), VolumeQuery(order.service, measure=False))
        return order.node if any(row.name == order.name for row in rows) else None

    def _serves_volumes(self, node: Key) -> bool:
        session = self._agents.session(node)
        return session is not None and steps.VOLUMES in session.hello.capabilities

    async def _delete_on_host(self, node: Key, order: VolumeOrder) -> None:
        require_capability(self._agents, node, steps.VOLUMES)
        await self._agents.ask(node, partial(DeleteVolume, order=order), Done)
        # The planner would record the volume again from an older report.
        if not await self._until(lambda: not self._reports(node, order)):
            raise NodemeshError(f"{node.name} still reports {order}; run the command again")

    def _reports(self, node: Key, order: VolumeOrder) -> bool:
        report = self._agents.report(node)
        return report is not None and order.name in report.volumes.get(order.service, ())

    async def _until(self, holds: Callable[[], bool]) -> bool:
        """A host's report may come a moment after its answer."""
        for _ in range(_REPORT_CHECKS):
            if holds():
                break
            await asyncio.sleep(0.05)
        return holds()

    def _holdings(self, key: Key, service: str | None) -> Holdings:
        """What the records and the connected hosts of the namespace say. Either may know more."""
        found: Holdings = defaultdict(set)

        def add(node: str, owner: str, names: Collection[str]) -> None:
            if names and service in (None, owner):
                found[node] |= {(owner, name) for name in names}

        for owner, record in self._store.records.services.items():
            for node, held in volumes.held(record).items():
                add(node, owner.name, held if owner.namespace == key.namespace else ())
        for host, _ in self._store.records.nodes.items():
            if host.namespace == key.namespace and (report := self._agents.report(host)):
                for name, reported in report.volumes.items():
                    add(host.name, name, reported)
        return dict(found)

    def _holder(self, key: Key, order: VolumeOrder) -> str:
        holdings = self._holdings(key, order.service)
        nodes = sorted(n for n, held in holdings.items() if (order.service, order.name) in held)
        if not nodes:
            raise NodemeshError(
                f"there is no volume {order} in {key.namespace}; see `nodemesh volume list`"
            )
        if order.node is None and nodes[1:]:
            raise NodemeshError(f"{order} is on {some(nodes)}; choose one with --node")
        if order.node not in (None, *nodes):
            raise NodemeshError(f"{order} is not on {order.node}, but on {some(nodes)}")
        return order.node or nodes[0]

    def _declared(self, owner: Key) -> set[str]:
        """The kept volumes that a service and its jobs name, or a job with no service."""
        service = self._store.services.get(owner)
        jobs = (
            job.spec
            for key, job in self._store.jobs.items()
            if key.sibling(owner_of_job(key.name, job.spec.service)) == owner
        )
        specs = [*([service.spec] if service else []), *jobs]
        return {name for spec in specs for name in spec.kept_volumes}

    async def _list_node(
        self, node: Key, held: set[tuple[str, str]], query: VolumeQuery
    ) -> list[ListedVolume]:
        try:
            answer = await self._agents.ask(node, partial(ListVolumes, query=query), VolumesListed)
        except NodemeshError as error:
            state = "Unknown" if self._agents.session(node) else "NodeOffline"
            if self._store.nodes.get(node) is None:
                state = "NodeDeleted"
            return [ListedVolume(*volume, node.name, state, None, str(error)) for volume in held]
        rows = [self._row(node, facts) for facts in answer.volumes]
        unlisted = held - {(facts.service, facts.name) for facts in answer.volumes}
        return rows + [self._unlisted(node, *volume) for volume in unlisted]

    def _row(self, node: Key, facts: VolumeFacts) -> ListedVolume:
        declared = self._declared(node.sibling(facts.service))
        state = "InUse" if facts.in_use else "Idle" if facts.name in declared else "NoService"
        state = "Unavailable" if facts.problem else state
        return ListedVolume(facts.service, facts.name, node.name, state, facts.size, facts.problem)

    def _unlisted(self, node: Key, service: str, name: str) -> ListedVolume:
        report = self._agents.report(node)
        record = self._store.records.services[node.sibling(service)]
        if report and name in report.volumes.get(service, ()):
            state, why = "Unknown", "its host has too many volumes to describe; name the service"
        elif name in record.unconfirmed_volumes.get(node.name, ()):
            state, why = "Pending", None
        else:
            state = "Unavailable"
            why = (
                f"the host does not have {service}/{name} any more; mount its disk, restore it "
                "with `nodemesh volume import`, or give it up with `nodemesh volume delete`"
            )
        return ListedVolume(service, name, node.name, state, None, why)


def _order(key: Key, arguments: str) -> VolumeOrder:
    """The host is asked about the very service that the request names, and that is recorded."""
    return replace(codec.decode(arguments, VolumeOrder), service=key.name)
