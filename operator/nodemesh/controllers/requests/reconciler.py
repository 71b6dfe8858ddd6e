"""Answers NodeRequests."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.request import NodeRequest, NodeRequestStatus, RequestAction
from nodemesh.controllers.jobs import requests as jobs
from nodemesh.controllers.requests.doctor import counters, doctor, trace
from nodemesh.controllers.requests.forget import forget
from nodemesh.controllers.requests.graph import graph
from nodemesh.controllers.requests.logs import logs
from nodemesh.controllers.requests.plan import plan
from nodemesh.controllers.requests.snapshots import restore, snapshot
from nodemesh.controllers.requests.top import top
from nodemesh.controllers.requests.volumes import VolumeRequests
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError, one_line
from nodemesh.kube.client import ApiError
from nodemesh.planning.status.conditions import ready, stalled, stamp
from nodemesh.protocol import codec

# Whoever asked has given up by then, and would not expect a restore to begin.
_LIFETIME = timedelta(minutes=10)


class RequestReconciler:
    def __init__(self, store: Store, agents: Agents, plans: Plans) -> None:
        self.loop = ReconcileLoop("NodeRequest", self._reconcile)
        self._store = store
        volumes = VolumeRequests(store, agents)
        self._actions: dict[RequestAction, Callable[[Key, str], Awaitable[object]]] = {
            RequestAction.FORGET: partial(forget, store),
            RequestAction.LOGS: partial(logs, store, agents),
            RequestAction.SNAPSHOT: partial(snapshot, agents, plans),
            RequestAction.RESTORE: partial(restore, store, agents, plans),
            RequestAction.DOCTOR: partial(doctor, store, agents, plans),
            RequestAction.TRACE: partial(trace, store, agents, plans),
            RequestAction.COUNTERS: partial(counters, store, agents),
            RequestAction.GRAPH: partial(graph, store, agents, plans),
            RequestAction.TOP: partial(top, agents, plans),
            RequestAction.RUN_JOB: partial(jobs.run, store),
            RequestAction.JOB_OUTPUT: partial(jobs.output, store, agents),
            RequestAction.PLAN: partial(plan, store, agents, plans),
            RequestAction.LIST_VOLUMES: volumes.list_all,
            RequestAction.DELETE_VOLUME: volumes.delete,
        }
        store.requests.listeners.append(lambda key, _old, _new: self.loop.wake(key))

    async def _reconcile(self, key: Key) -> float | None:
        request = self._store.requests.get(key)
        if request is None:
            return None
        meta, now = request.metadata, datetime.now(UTC)
        left = ((meta.creation_timestamp or now) + _LIFETIME - now).total_seconds()
        if request.status.observed_generation != meta.generation:
            await self._answer(request, expired=left <= 0)
        elif meta.generate_name:  # One with a name of its own may be in Git, and would come back.
            if left > 0:
                return left
            await self._store.requests.delete(request)  # Its command was killed.
        return None

    async def _answer(self, request: NodeRequest, *, expired: bool) -> None:
        key, spec, result = request.key, request.spec, None
        try:
            if expired:
                raise NodemeshError("the request is over ten minutes old; make it again")
            answer = await self._actions[spec.action](key.sibling(spec.target), spec.arguments)
            findings = ready("Done", "the request was carried out")
            result = codec.encode(answer).decode()
        except ApiError:
            raise
        except NodemeshError as error:
            findings = stalled("Refused", one_line(str(error)))
        status = stamp(NodeRequestStatus(result=result), request, findings, datetime.now(UTC))
        await self._store.requests.write_status(request, status)
