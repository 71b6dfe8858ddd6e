"""Has a quorum's planned step carried out, one at a time for each cluster."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.logs import Complaints
from nodemesh.planning.core.desired import Plan
from nodemesh.protocol.messages import ChangeMembers, Done, UpgradeEtcd

log = logging.getLogger(__name__)

_TIMEOUT = 30
_UPGRADE_TIMEOUT = 150  # The member saves a snapshot first.
# etcd refuses a change until its members have been connected for five seconds.
_AFTER_REFUSAL = 0.4
_AFTER_CHANGE = 0.2


class QuorumDriver:
    def __init__(
        self, store: Store, agents: Agents, plans: Plans, replan: Callable[[Key], None]
    ) -> None:
        self.loop = ReconcileLoop("quorum", self._act)
        self._store, self._agents, self._plans, self._replan = store, agents, plans, replan
        self._acting: set[Key] = set()
        self._complaints = Complaints(log)
        plans.listeners.append(self._plan_changed)

    def _plan_changed(self, key: Key, _old: Plan | None, new: Plan | None) -> None:
        """A plan that was made while a step was under way is passed over."""
        if new and new.quorum and new.quorum.step and key not in self._acting:
            self.loop.wake(key)

    async def _act(self, key: Key) -> None:
        plan = self._plans.get(key)
        if plan is None or plan.suspended or not (verdict := plan.quorum) or not verdict.step:
            return
        self._acting.add(key)
        step, leader = verdict.step, verdict.status.leader
        try:
            if step.verb in ("upgrade", "restart"):
                restart = partial(UpgradeEtcd, flags_only=step.verb == "restart")
                await self._agents.ask(key.sibling(step.name), restart, Done, _UPGRADE_TIMEOUT)
            elif leader and verdict.change and verdict.view:
                command = partial(ChangeMembers, change=verdict.change, expected=verdict.view)
                await self._agents.ask(key.sibling(leader), command, Done, _TIMEOUT)
            if step and (cluster := self._store.clusters.get(key)):
                self._store.events.normal(cluster, "QuorumChanged", f"{step.verb} {step.name}")
            await asyncio.sleep(_AFTER_CHANGE)
        except NodemeshError as error:
            self._complaints.report(f"NodeCluster {key}: the quorum's next step must wait: {error}")
            await asyncio.sleep(_AFTER_REFUSAL)
        finally:
            self._acting.discard(key)
            self._replan(key)
