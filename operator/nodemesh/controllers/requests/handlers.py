"""Answers NodeRequests."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from nodemesh.api.base import Key
from nodemesh.api.request import NodeRequest, NodeRequestStatus, RequestAction
from nodemesh.controllers.requests.doctor import doctor
from nodemesh.controllers.requests.forget import forget
from nodemesh.controllers.requests.graph import graph
from nodemesh.controllers.requests.logs import logs
from nodemesh.controllers.requests.plan import plan
from nodemesh.controllers.requests.snapshots import restore, snapshot
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
from nodemesh.errors import NodemeshError, one_line
from nodemesh.kube.client import ApiError
from nodemesh.planning.status.conditions import ready, stalled, stamp
from nodemesh.protocol import codec

# Whoever asked has given up by then, and would not expect a restore to begin.
_LIFETIME = timedelta(minutes=10)
_ACTIONS: dict[RequestAction, Callable[[World, Key, str], Awaitable[object]]] = {
    RequestAction.FORGET: forget,
    RequestAction.LOGS: logs,
    RequestAction.SNAPSHOT: snapshot,
    RequestAction.RESTORE: restore,
    RequestAction.DOCTOR: doctor,
    RequestAction.GRAPH: graph,
    RequestAction.PLAN: plan,
}


class RequestController:
    def __init__(self, world: World, tasks: asyncio.TaskGroup) -> None:
        self.queue = WorkQueue("NodeRequest", self._reconcile, tasks)
        self._world = world

    async def _reconcile(self, key: Key) -> float | None:
        request = self._world.requests.get(key)
        if request is None:
            return None
        meta, now = request.metadata, datetime.now(UTC)
        left = ((meta.creation_timestamp or now) + _LIFETIME - now).total_seconds()
        if request.status.observed_generation != meta.generation:
            await self._answer(request, expired=left <= 0)
        elif meta.generate_name:  # One with a name of its own may be in Git, and would come back.
            if left > 0:
                return left
            await self._world.requests.delete(request)  # Its command was killed.
        return None

    async def _answer(self, request: NodeRequest, *, expired: bool) -> None:
        key, spec, result = request.key, request.spec, None
        try:
            if expired:
                raise NodemeshError("the request is over ten minutes old; make it again")
            answer = await _ACTIONS[spec.action](
                self._world, key.sibling(spec.target), spec.arguments
            )
            findings, result = (
                ready("Done", "the request was carried out"),
                codec.encode(answer).decode(),
            )
        except ApiError:
            raise
        except NodemeshError as error:
            findings = stalled("Refused", one_line(str(error)))
        generation = request.metadata.generation
        conditions = stamp(findings, request.status, generation, datetime.now(UTC))
        status = NodeRequestStatus(
            observed_generation=generation, conditions=conditions, result=result
        )
        await self._world.requests.write_status(request, status)
