"""Reconciles a NodeCluster: keeps its plan current and sums up its status."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from nodemesh.api.base import TIMER_FINALIZER, Key
from nodemesh.api.cluster import DeletionPolicy, NodeCluster
from nodemesh.api.windows import WindowStatus
from nodemesh.controllers.cluster import failover
from nodemesh.controllers.cluster.inputs import Inputs
from nodemesh.controllers.cluster.planner import Planner
from nodemesh.controllers.cluster.recovery import StalledError
from nodemesh.controllers.network import access, holders
from nodemesh.controllers.runtime import departures, finalizers
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.planning import OvertakenError
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.upgrades import status as upgrade_status
from nodemesh.errors import NodemeshError, one_line
from nodemesh.kube.client import ApiError, RefusedError
from nodemesh.kube.records import UnreadableError
from nodemesh.planning.connector.status import CONNECTOR_READY
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.feature import edits_of
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.core.windows import windows_of
from nodemesh.planning.status.cluster import describe_cluster, listed, still_applying, unplanned
from nodemesh.planning.status.conditions import Finding, Problem, kept
from nodemesh.protocol.jobs import job_service

_PAUSE, _PAUSE_PER_NODE = 0.05, 0.0002
# Below this many nodes a round is cheap, and the pause would only slow each step of a rollout.
_SMALL_CLUSTER = 25
_RETRY_PLANNING = 10
# While only the counts of nodes change, the status is written at most this often.
_PROGRESS_EVERY = 1.0


@dataclass
class _Memory:
    handled_request: str | None
    outdated: bool = True
    status_written: float = 0
    # The quorum's members that the plan has not heard from, although they may be back by now.
    unheard: frozenset[str] = frozenset()
    # The plan was made while hosts were still connecting to this new leader.
    provisional: bool = False


class ClusterReconciler:
    def __init__(
        self, store: Store, agents: Agents, plans: Plans, apply_all: Callable[[Key], None]
    ) -> None:
        self.loop = ReconcileLoop("NodeCluster", self._reconcile, store.clusters, self._pause)
        self._store, self._agents, self._plans, self._apply_all = store, agents, plans, apply_all
        self._inputs = Inputs(store, agents, self.loop.wake)
        store.clusters.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        holders.watch(store, self.replan)
        self._memories: dict[Key, _Memory] = {}
        # By cluster: the peers that its hosts were last told to accept.
        self._peers = {key: access.peers_at_start(store, c) for key, c in store.clusters.items()}

    def replan(self, key: Key) -> None:
        """Ask for a new plan after a change that no watch and no agent reports."""
        if memory := self._memories.get(key):
            memory.outdated = True
        self.loop.wake(key)

    async def dissolve(self, cluster: NodeCluster) -> None:
        records, key = self._store.records, cluster.key

        def dismiss(record: NodeRecord) -> NodeRecord:
            return record.leaving() if record.cluster == key.name else record

        self._forget(key)
        members = [name for name, record in records.nodes.group(key).items() if record.membership]
        if members and cluster.spec.deletion_policy is DeletionPolicy.ORPHAN:
            await records.clusters.update(key, lambda record: replace(record, orphaned=True))
        else:
            leaves = {key.sibling(name): dismiss for name in members}
            for refusal in (await records.nodes.update_each(leaves)).values():
                raise refusal
            await departures.erase_cluster(self._store, key)

    def _pause(self, key: Key) -> float:
        """A round reads every Node, so a large cluster gets fewer, and a change stays linear."""
        plan = self._plans.get(key)
        nodes = len(plan.considered) if plan else 0
        return max(_PAUSE * min(nodes / _SMALL_CLUSTER, 1), _PAUSE_PER_NODE * nodes)

    async def _reconcile(self, key: Key) -> float | None:
        clusters = self._store.clusters
        cluster = clusters.get(key)
        if cluster is None or cluster.deleting:
            self._forget(key)
            if cluster:  # It may have been deleted under an earlier release.
                others = [name for name in cluster.metadata.finalizers if name != TIMER_FINALIZER]
                await clusters.set_finalizers(cluster, others)
            return None
        try:
            if not await finalizers.is_claimed(clusters, cluster):
                return finalizers.CLAIM_SECONDS
        except RefusedError as error:
            await self._stall(cluster, error.problem())
            raise
        memory = self._memories.setdefault(key, _Memory(cluster.status.last_handled_reconcile_at))
        memory.outdated |= self._inputs.have_changed(key) or key in self._plans.stalls
        memory.outdated |= key in self._store.records.clusters.unreadable
        if memory.provisional and not failover.awaits_hosts(self._store, self._agents, key):
            memory.outdated = True
        plan = self._plans.get(key)
        if plan is None or memory.outdated or (plan.recheck and plan.recheck <= datetime.now(UTC)):
            plan = await self._replan(cluster, memory)
        if plan is None:
            return _RETRY_PLANNING
        waits, latest = [], clusters.get(key)
        windows = windows_of(cluster, datetime.now(UTC))
        if latest and edits_of(latest) == edits_of(cluster):
            waits.append(await self._write_status(latest, plan, memory, windows.status))
        for moment in filter(None, (plan.recheck, windows.recheck)):
            waits.append((moment - datetime.now(UTC)).total_seconds())
        return min((wait for wait in waits if wait is not None), default=None)

    def _forget(self, key: Key) -> None:
        self._memories.pop(key, None)
        self._peers.pop(key, None)
        self._plans.unpublished.pop(key, None)
        self._inputs.forget(key)
        self._store.secrets.forget(key)
        self._store.kubernetes_services.forget(key)
        self._plans.put(key, None)

    async def _replan(self, cluster: NodeCluster, memory: _Memory) -> Plan | None:
        key, request, plan = cluster.key, cluster.reconcile_request, None
        requested, memory.outdated = request not in (None, memory.handled_request), False
        members = self._store.records.clusters[key].quorum.members
        unheard = frozenset(name for name in members if not self._agents.session(key.sibling(name)))
        provisional = failover.awaits_hosts(self._store, self._agents, key)
        planner = Planner(self._store, self._agents, cluster, self._plans.get(key))
        try:
            plan = await planner.plan(retry_canaries=requested, former_peers=self._peers.get(key))
        except OvertakenError:
            self.loop.wake(key)
        except StalledError as error:
            await self._stall(cluster, error.problem)
        except UnreadableError as error:
            await self._stall(cluster, error.problem())
        except ApiError as error:
            if isinstance(error, RefusedError):
                await self._stall(cluster, Problem("PlanningFailed", str(error)))
            raise
        except NodemeshError as error:
            await self._stall(cluster, Problem("KeysUnavailable", str(error)))
        except Exception as error:
            await self._stall(cluster, Problem("PlanningFailed", one_line(repr(error), 500)))
            raise
        finally:
            memory.outdated |= plan is None
        if plan:
            if provisional:
                plan = failover.with_last_statuses(self._store, self._agents, cluster, plan)
            memory.handled_request, memory.unheard = request, unheard
            memory.provisional = provisional
            self._peers[key] = {name: peer.via for name, peer in plan.desired.members.items()}
            if requested:
                self._apply_all(key)
            self._plans.put(key, plan)
        return plan

    async def _stall(self, cluster: NodeCluster, problem: Problem) -> None:
        self._plans.stall(cluster.key, problem)
        clusters = self._store.clusters
        latest = clusters.get(cluster.key) or cluster
        status = unplanned(latest, problem, datetime.now(UTC), self._warnings(latest, None))
        await clusters.write_status(latest, status)

    def _warnings(self, cluster: NodeCluster, plan: Plan | None) -> list[Finding]:
        peers, presence = self._peers.get(cluster.key, {}), self._agents.presence
        warnings = access.findings(self._store, presence, cluster, plan, peers)
        if plan:
            warnings += holders.findings(self._store, self._agents, cluster.key, plan)
        if cause := self._plans.unpublished.get(cluster.key):
            warnings.append(Finding("StatePublished", False, RefusedError.reason, cause))
        if connectors := self._plans.connectors.get(cluster.key):
            warnings.append(connectors)
        elif cluster.spec.kubernetes.connector:  # A new leader has yet to look at them.
            warnings += [kept(c) for c in cluster.status.conditions if c.type == CONNECTOR_READY]
        return warnings

    async def _write_status(
        self, cluster: NodeCluster, plan: Plan, memory: _Memory, window: WindowStatus | None
    ) -> float | None:
        store, key, presence = self._store, cluster.key, self._agents.presence
        nodes = store.nodes.group(key)
        wait = memory.status_written + _PROGRESS_EVERY - time.monotonic()
        if wait > 0 and still_applying(cluster, plan, nodes, presence.reachable):
            return wait
        reachable = {name for name in nodes if presence.reachable(key.sibling(name))}
        reconnecting = {
            name for name in reachable if self._agents.is_reconnecting(key.sibling(name))
        }
        reconnecting |= reachable & memory.unheard
        records, now = store.records.nodes.group(key), datetime.now(UTC)
        upgrades, of_upgrades = upgrade_status.of_cluster(store, self._agents, self._plans, cluster)
        warnings = [*self._warnings(cluster, plan), *of_upgrades]
        reports = {name: self._agents.report(key.sibling(name)) for name in reachable}
        seen = {name: report.liveness for name, report in reports.items() if report}
        alone = {name: own.missing for name, own in seen.items() if own and own.alive == 0}
        status = describe_cluster(
            cluster, plan, nodes, records, reachable, reconnecting, alone, now, warnings
        )
        absent = store.records.services.group(key).keys() - store.services.group(key).keys()
        jobs = {name for name, job in store.records.jobs.group(key).items() if not job.deleted}
        absent |= set(map(job_service, jobs - store.jobs.group(key).keys()))
        status = status.but(
            last_handled_reconcile_at=memory.handled_request,
            absent_services=listed(absent),
            maintenance_window=window,
            agent_upgrades=upgrades,
        )
        if status == cluster.status:
            return None
        if wait > 0 and status.but(nodes=cluster.status.nodes) == cluster.status:
            return wait
        await store.clusters.write_status(cluster, status)
        memory.status_written = time.monotonic()
        return None
