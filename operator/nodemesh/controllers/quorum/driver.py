"""Has a quorum's planned step carried out, one at a time for each cluster.

A step and the disruption budget must never both take a voter away. So each is recorded before any
host hears of it, and both hold the same lock while they check the other's record and write theirs.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.controllers.disruption.fleet import hosts_at_work
from nodemesh.controllers.quorum.membership import leaving_members
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.gateway.session import CommandRefusedError
from nodemesh.planning.core import refusals
from nodemesh.planning.core.records import ClusterRecord
from nodemesh.planning.quorum.plan import QuorumPlan
from nodemesh.planning.quorum.steps import Step
from nodemesh.protocol.messages import ChangeMembers, Done, UpgradeEtcd

_TIMEOUT = 30
_UPGRADE_TIMEOUT = 150  # The member saves a snapshot first.
# A reservation is this much longer than it must be, so that the next steps need no write.
_SPARE_TIME = timedelta(seconds=15)
# etcd refuses a change until its members have been connected for five seconds. So at first a
# refusal is normal: it is retried quickly, and not shown.
_QUICK_RETRY, _REFUSALS_EXPECTED = timedelta(seconds=0.4), timedelta(seconds=10)
_AFTER_CHANGE = 0.2  # For the report that shows the step's result.


@dataclass
class _Attempts:
    # Until then an attempt that got no answer, or an earlier operator's, may still take effect.
    unanswered_until: datetime | None
    refusal: refusals.Refusal | None
    last_ended: datetime | None = None


class QuorumDriver:
    def __init__(
        self,
        store: Store,
        agents: Agents,
        plans: Plans,
        replan: Callable[[Key], None],
        budget_lock: Callable[[Key], asyncio.Lock],
    ) -> None:
        self.loop = ReconcileLoop("quorum", self._reconcile)
        self._store, self._agents, self._plans, self._replan = store, agents, plans, replan
        self._budget_lock = budget_lock
        self._attempts: dict[Key, _Attempts] = {}
        plans.listeners.append(lambda key, _old, _new: self.loop.wake(key))

    async def _reconcile(self, key: Key) -> float | None:
        plan, record = self._plans.get(key), self._store.records.clusters[key]
        if plan is None:
            self._attempts.pop(key, None)
        # A stalled cluster keeps its last plan, which says nothing of the voters' health now.
        if key in self._plans.stalls or not (plan and (planned := plan.quorum) and planned.time):
            return None
        inherited = _Attempts(record.quorum_step_until, record.quorum_refusal)
        attempts, now = self._attempts.setdefault(key, inherited), datetime.now(UTC)
        if attempts.last_ended and planned.time < attempts.last_ended:
            self._replan(key)  # This plan was made before the last step's outcome was known.
            return None
        step = None if plan.suspended else planned.step
        if attempts.refusal and attempts.refusal.what != str(step):
            attempts.refusal = None
        refusal = attempts.refusal
        if step and not refusals.must_wait(refusal, str(step), now):
            await self._attempt(key, planned, step, attempts)
            attempts.last_ended = datetime.now(UTC)
            self._replan(key)
            return None
        if refusal is None or refusal.retry_at - refusal.since > _REFUSALS_EXPECTED:
            # No attempt follows soon, so deployments may go on.
            await self._record(key, attempts.unanswered_until, refusal)
        return (refusal.retry_at - now).total_seconds() if refusal else None

    async def _attempt(
        self, key: Key, planned: QuorumPlan, step: Step, attempts: _Attempts
    ) -> None:
        timeout = _UPGRADE_TIMEOUT if step.verb == "upgrade" else _TIMEOUT
        try:
            if not await self._reserve(key, planned, timeout):
                return
            if planned.change and planned.view:
                leader = planned.status.leader or ""
                change = partial(ChangeMembers, change=planned.change, expected=planned.view)
                await self._agents.ask(key.sibling(leader), change, Done, timeout)
            else:
                restart = partial(UpgradeEtcd, flags_only=step.verb == "restart")
                await self._agents.ask(key.sibling(step.name), restart, Done, timeout)
        except NodemeshError as error:
            if not isinstance(error, CommandRefusedError):
                attempts.unanswered_until = self._store.records.clusters[key].quorum_step_until
            now, previous = datetime.now(UTC), attempts.refusal
            attempts.refusal = refusals.refused(
                previous, str(step), str(error), now, _QUICK_RETRY, _REFUSALS_EXPECTED
            )
            return
        attempts.refusal = None
        if cluster := self._store.clusters.get(key):
            self._store.events.normal(cluster, "QuorumChanged", str(step))
        await asyncio.sleep(_AFTER_CHANGE)

    async def _reserve(self, key: Key, planned: QuorumPlan, timeout: float) -> bool:
        """Keep the budget off the members, unless one was taken since the step was planned."""
        store = self._store
        async with self._budget_lock(key):
            record = store.records.clusters[key]
            peers = store.members(key) | leaving_members(store, key, record.quorum)
            busy = hosts_at_work(store, key, self._agents.hosts(key, peers))
            if (busy - planned.busy) & record.quorum.members.keys():
                return False
            needed = datetime.now(UTC) + timedelta(seconds=timeout)
            if record.quorum_step_until is None or record.quorum_step_until < needed:
                await self._record(key, needed + _SPARE_TIME, record.quorum_refusal)
            return True

    async def _record(
        self, key: Key, until: datetime | None, refusal: refusals.Refusal | None
    ) -> None:
        def change(record: ClusterRecord) -> ClusterRecord:
            changed = replace(record, quorum_step_until=until, quorum_refusal=refusal)
            return changed if record.mesh_id else record  # The cluster may have been deleted.

        await self._store.records.clusters.update(key, change)
