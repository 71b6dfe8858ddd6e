"""Keeps each cluster's state ConfigMap current, off the path of its plan."""

import asyncio

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
from nodemesh.errors import NodemeshError
from nodemesh.kube import state
from nodemesh.kube.client import ApiError

_REST = 1


class Publisher:
    def __init__(self, world: World, tasks: asyncio.TaskGroup) -> None:
        self.queue = WorkQueue("state", self._publish, tasks, lambda _: _REST)
        self._world = world

    async def _publish(self, key: Key) -> None:
        world = self._world
        cluster, plan = world.clusters.get(key), world.plans.get(key)
        if cluster and plan and not cluster.deleting:
            try:
                await state.publish(world.api, cluster, plan.state)
            except NodemeshError as error:
                if isinstance(error, ApiError) and (error.transient or error.status == 409):
                    raise
                world.events.warning(cluster, "StateNotPublished", str(error))
