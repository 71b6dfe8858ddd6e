"""Has a cluster's agents follow the operator's release. A host is recorded before it is told."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.node import Node
from nodemesh.api.upgrades import AgentUpgrades
from nodemesh.controllers.disruption.budgets import Budgets
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.orders import Orders
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import some
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import UpgradeRecord
from nodemesh.planning.core.windows import windows_of
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import READY
from nodemesh.planning.upgrades import rollout
from nodemesh.planning.upgrades.outcomes import Observations, Outcome, Update
from nodemesh.planning.upgrades.status import halt_message
from nodemesh.protocol.messages import UpgradeAgent
from nodemesh.protocol.report import Report

_WHILE_UNFINISHED = 5


class UpgradeReconciler:
    def __init__(
        self,
        store: Store,
        agents: Agents,
        plans: Plans,
        budgets: Budgets,
        wake_cluster: Callable[[Key], None],
    ) -> None:
        self.loop = ReconcileLoop("agent upgrades", self._reconcile, pause=budgets.pause)
        self._store, self._agents, self._plans, self._budgets = store, agents, plans, budgets
        self._wake_cluster, self._started = wake_cluster, datetime.now(UTC)
        self._orders: dict[Key, Orders] = {}
        for index in (store.clusters, store.records.disruptions, plans):
            index.listeners.append(lambda key, _old, _new: self._wake(key))
        store.nodes.listeners.append(self._node_changed)
        agents.presence.listeners.append(self._agent_changed)

    def _in_use(self, key: Key) -> bool:
        """Upgrades that are under way are followed to their end, even if no more are wanted."""
        cluster = self._store.clusters.get(key)
        wanted = cluster and cluster.spec.agent_upgrades
        under_way = self._store.records.clusters[key].upgrade.in_progress
        return bool(wanted or under_way) or self._budgets.is_used_by(key, rollout.OWNER)

    def _wake(self, key: Key) -> None:
        if key in self._orders or self._in_use(key):
            self.loop.wake(key)

    def _wake_for(self, node: Key) -> None:
        if cluster := self._store.records.nodes[node].cluster:
            self._wake(node.sibling(cluster))

    def _node_changed(self, key: Key, *versions: Node | None) -> None:
        old, new = (node and (node.status.agent, node.status.holds(READY)) for node in versions)
        if old != new:
            self._wake_for(key)

    def _agent_changed(self, key: Key, old: Report | None, new: Report | None) -> None:
        if not (old and new and old.upgrade == new.upgrade):
            self._wake_for(key)

    async def _reconcile(self, key: Key) -> float | None:
        cluster, plan = self._store.clusters.get(key), self._plans.get(key)
        if cluster is None or cluster.deleting or plan is None:
            self._forget(key)
            return None
        orders = self._orders.get(key) or self._orders.setdefault(key, self._new_orders(key))
        try:
            return await self._advance(cluster, plan, orders)
        except RefusedError as error:
            self._hold_back(key, str(error))
            return RETRY_REFUSED

    async def _advance(self, cluster: NodeCluster, plan: Plan, orders: Orders) -> float | None:
        key = cluster.key
        async with self._budgets.open(key) as budget:
            # The cluster may have been suspended during the wait for the lock.
            cluster = self._store.clusters.get(key) or cluster
            seen = self._observe(cluster, plan, budget.fleet.hosts, orders)
            update = Update(self._store.records.clusters[key].upgrade, seen)
            backing_off = orders.backing_off(seen.now)
            record, held_back = rollout.start_hosts(update.record, seen, budget, backing_off.keys())
        await self._save(key, record)
        self._announce(cluster, update.outcomes)
        for node, order in rollout.orders_due(record, seen).items():
            orders.send(node, rollout.OWNER, partial(UpgradeAgent, order=order))
        pending = rollout.pending_hosts(record, seen)
        orders.keep_refusals(rollout.OWNER, pending.__contains__)
        refusals = f"to be asked again: {some(orders.causes, 3)}" if orders.causes else None
        self._hold_back(key, seen.obstacle or "; ".join(filter(None, [held_back, refusals])))
        if record.in_progress or held_back or backing_off:
            return min([_WHILE_UNFINISHED, *backing_off.values()])
        if not self._in_use(key):
            self._forget(key)
        recheck = windows_of(cluster, seen.now).recheck if pending else None
        return (recheck - seen.now).total_seconds() if recheck else None

    def _observe(
        self, cluster: NodeCluster, plan: Plan, hosts: Hosts, orders: Orders
    ) -> Observations:
        now, stall = datetime.now(UTC), self._plans.stalls.get(cluster.key)
        return Observations(
            hosts,
            self._agents.release,
            cluster.spec.agent_upgrades or AgentUpgrades(),
            now,
            self._started,
            cluster.reconcile_request,
            frozenset(orders.sending),
            obstacle=stall.message if stall else rollout.cluster_obstacle(cluster, plan, now),
        )

    async def _save(self, key: Key, record: UpgradeRecord) -> None:
        """The record of a cluster that was deleted meanwhile is not made again."""
        await self._store.records.clusters.update(
            key, lambda whole: replace(whole, upgrade=record) if whole.mesh_id else whole
        )

    def _announce(self, cluster: NodeCluster, outcomes: list[Outcome]) -> None:
        events = self._store.events
        for outcome in outcomes:
            post = events.warning if outcome.warning else events.normal
            if node := self._store.nodes.get(cluster.key.sibling(outcome.node)):
                post(node, outcome.reason, outcome.message)
            if outcome.halts:
                message = halt_message(outcome.node, outcome.message)
                events.warning(cluster, "AgentUpgradesHalted", message)

    def _hold_back(self, key: Key, why: str) -> None:
        if self._plans.upgrades_held_back.get(key) != why:
            self._plans.upgrades_held_back[key] = why
            self._wake_cluster(key)

    def _forget(self, key: Key) -> None:
        self._orders.pop(key, None)
        self._plans.upgrades_held_back.pop(key, None)

    def _new_orders(self, key: Key) -> Orders:
        async def release(node: str) -> None:
            record = self._store.records.clusters[key].upgrade
            others = {other: run for other, run in record.in_progress.items() if other != node}
            await self._save(key, replace(record, in_progress=others))

        return Orders(self._agents, self.loop, key, release)
