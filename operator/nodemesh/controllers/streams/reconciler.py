"""Answers each NodeStream with a ticket for the gateway."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.stream import NodeStream, NodeStreamStatus, StreamAction
from nodemesh.controllers.requests.volumes import VolumeRequests
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.streams.audit import Audit
from nodemesh.controllers.streams.destination import Destination, require_capability
from nodemesh.controllers.streams.exec import choose_instance
from nodemesh.errors import NodemeshError, one_line
from nodemesh.gateway.streams import TICKET_SECONDS, Streams, Ticket
from nodemesh.kube.client import ApiError
from nodemesh.planning.status.conditions import ready, stalled, stamp
from nodemesh.protocol import codec
from nodemesh.protocol.messages import Done, OpenStream

_LIFETIME = timedelta(minutes=10)


class StreamReconciler:
    def __init__(self, store: Store, agents: Agents, streams: Streams) -> None:
        self.loop = ReconcileLoop("NodeStream", self._reconcile)
        self._store, self._agents, self._streams = store, agents, streams
        volumes = VolumeRequests(store, agents)
        # Each is given the service's key and the arguments.
        self._actions: dict[StreamAction, Callable[[Key, str], Awaitable[Destination]]] = {
            StreamAction.EXEC: partial(choose_instance, store, agents),
            StreamAction.EXPORT_VOLUME: volumes.export,
            StreamAction.IMPORT_VOLUME: volumes.import_,
        }
        store.streams.listeners.append(lambda key, _old, _new: self.loop.wake(key))

    async def _reconcile(self, key: Key) -> float | None:
        stream = self._store.streams.get(key)
        if stream is None:
            return None
        meta, now = stream.metadata, datetime.now(UTC)
        left = ((meta.creation_timestamp or now) + _LIFETIME - now).total_seconds()
        if left <= 0:
            await self._store.streams.delete(stream)  # Its command was killed.
            return None
        if stream.status.observed_generation != meta.generation:
            await self._answer(stream)
        return left

    async def _answer(self, stream: NodeStream) -> None:
        spec, uid, result = stream.spec, stream.metadata.uid, None
        try:
            service = stream.key.sibling(spec.service)
            destination = await self._actions[spec.action](service, spec.arguments)
            directions = self._streams.issue(uid, self._ticket(stream, destination))
            findings = ready("Issued", f"the ticket can be used once, within {TICKET_SECONDS} s")
            result = codec.encode(directions).decode()
        except ApiError:
            raise
        except NodemeshError as error:
            findings = stalled("Refused", one_line(str(error)))
        status = stamp(NodeStreamStatus(result=result), stream, findings, datetime.now(UTC))
        await self._store.streams.write_status(stream, status)

    def _ticket(self, stream: NodeStream, destination: Destination) -> Ticket:
        node, spec = stream.key.sibling(destination.node), stream.spec
        require_capability(self._agents, node, destination.purpose)
        user, activity = one_line(spec.user, 256), one_line(destination.activity, 300)
        description = f"{user} {activity} on {node.name}"
        audit = Audit(self._store, stream, description)

        async def end(ending: str) -> None:
            await audit.ended(ending)
            if destination.on_end:
                await destination.on_end()

        async def begin(token: str) -> None:
            await audit.started()
            require_capability(self._agents, node, destination.purpose)
            command = partial(
                OpenStream,
                token=token,
                name=stream.metadata.name,
                purpose=destination.purpose,
                arguments=codec.encode(destination.arguments).decode(),
                description=description,
            )
            await self._agents.ask(node, command, Done)

        return Ticket(node, spec.secret_hash, begin, end)
