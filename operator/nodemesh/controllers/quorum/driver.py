"""Has a quorum's planned step carried out, one at a time for each cluster."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.world import World
from nodemesh.errors import NodemeshError
from nodemesh.logs import Complaints
from nodemesh.planning.quorum.judge import Verdict
from nodemesh.protocol.messages import ChangeMembers, Done, UpgradeEtcd

log = logging.getLogger(__name__)

_TIMEOUT = 30
_UPGRADE_TIMEOUT = 150  # The member saves a snapshot first.
# etcd refuses a change until its members have been connected for five seconds.
_AFTER_REFUSAL = 0.4
_AFTER_CHANGE = 0.2


class QuorumDriver:
    def __init__(
        self, world: World, tasks: asyncio.TaskGroup, replan: Callable[[Key], None]
    ) -> None:
        self._world, self._tasks, self._replan = world, tasks, replan
        self._acting: set[Key] = set()
        self._complaints = Complaints(log)

    def drive(self, key: Key, verdict: Verdict) -> None:
        if verdict.step and key not in self._acting:
            self._acting.add(key)
            self._tasks.create_task(self._act(key, verdict))

    async def _act(self, key: Key, verdict: Verdict) -> None:
        step, leader = verdict.step, verdict.status.leader
        try:
            if step and step.verb == "upgrade":
                await self._world.ask(key.sibling(step.name), UpgradeEtcd, Done, _UPGRADE_TIMEOUT)
            elif leader and verdict.change and verdict.view:
                command = partial(ChangeMembers, change=verdict.change, expected=verdict.view)
                await self._world.ask(key.sibling(leader), command, Done, _TIMEOUT)
            if step and (cluster := self._world.clusters.get(key)):
                self._world.events.normal(cluster, "QuorumChanged", f"{step.verb} {step.name}")
            await asyncio.sleep(_AFTER_CHANGE)
        except NodemeshError as error:
            self._complaints.report(f"NodeCluster {key}: the quorum's next step must wait: {error}")
            await asyncio.sleep(_AFTER_REFUSAL)
        self._acting.discard(key)
        self._replan(key)
