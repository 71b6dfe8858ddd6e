"""Keeps each cluster's state ConfigMap current, off the path of its plan."""

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.kube import state
from nodemesh.kube.client import ApiError
from nodemesh.planning.core.desired import Plan

_PAUSE = 1


class Publisher:
    def __init__(self, store: Store, plans: Plans) -> None:
        self.loop = ReconcileLoop("state", self._publish, pause=lambda _: _PAUSE)
        self._store, self._plans = store, plans
        plans.listeners.append(self._plan_changed)

    def _plan_changed(self, key: Key, old: Plan | None, new: Plan | None) -> None:
        if new and new.state != (old and old.state):
            self.loop.wake(key)

    async def _publish(self, key: Key) -> None:
        store = self._store
        cluster, plan = store.clusters.get(key), self._plans.get(key)
        if cluster and plan and not cluster.deleting:
            try:
                await state.publish(store.api, cluster, plan.state)
            except NodemeshError as error:
                if isinstance(error, ApiError) and (error.transient or error.status == 409):
                    raise
                store.events.warning(cluster, "StateNotPublished", str(error))
