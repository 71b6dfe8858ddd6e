"""Reconciles a NodeCluster: keeps its plan current and sums up its status."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from nodemesh.api.base import LEAVE_FINALIZER, Key
from nodemesh.api.cluster import DeletionPolicy, NodeCluster
from nodemesh.controllers.cluster.planner import OvertakenError, Planner
from nodemesh.controllers.runtime import departures
from nodemesh.controllers.runtime.queue import WorkQueue
from nodemesh.controllers.runtime.world import World
from nodemesh.errors import NodemeshError, one_line
from nodemesh.kube.client import ApiError, ConflictError
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import NodeRecord
from nodemesh.planning.status.cluster import describe_cluster, listed, still_applying, unplanned
from nodemesh.planning.status.conditions import Problem

_REST, _REST_PER_NODE = 0.05, 0.0002
_RETRY_PLANNING = 10
# While only the counts move, a status write this often is enough.
_PROGRESS_EVERY = 1.0


class ClusterController:
    def __init__(
        self,
        world: World,
        tasks: asyncio.TaskGroup,
        wake_node: Callable[[Key], None],
        request_node: Callable[[Key], None],
        on_plan: Callable[[Key, Plan | None], None],
    ) -> None:
        self.queue = WorkQueue("NodeCluster", self._reconcile, tasks, self._rest)
        self._world = world
        self._wake_node = wake_node
        self._request_node = request_node
        self._on_plan = on_plan
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._outdated: set[Key] = set()
        self._written: dict[Key, float] = {}
        self._requests: dict[Key, str | None] = {}

    def replan(self, key: Key) -> None:
        self._outdated.add(key)
        self.queue.add(key)

    def _rest(self, key: Key) -> float:
        """A round reads every Node, so a large cluster gets fewer, and a change stays linear."""
        plan = self._world.plans.get(key)
        return max(_REST, _REST_PER_NODE * len(plan.considered) if plan else 0)

    async def _reconcile(self, key: Key) -> float | None:
        world = self._world
        cluster = world.clusters.get(key)
        if cluster is None or cluster.deleting:
            self._forget(key)
            if cluster and LEAVE_FINALIZER in cluster.metadata.finalizers:
                await self._dissolve(cluster)
            return None
        await world.clusters.set_finalizer(cluster, present=True)
        if (key in self._outdated or key not in world.plans) and not await self._replan(cluster):
            return _RETRY_PLANNING
        latest = world.clusters.get(key)
        if latest and _same_spec(latest, cluster) and not latest.deleting:
            return await self._publish(latest)
        return None

    def _forget(self, key: Key) -> None:
        for memory in (self._world.plans, self._written, self._requests, self._timers):
            memory.pop(key, None)
        self._world.stalls.pop(key, None)
        self._outdated.discard(key)
        self._world.secrets.forget(key)
        self._wake(key)
        self._on_plan(key, None)

    def _wake(self, key: Key) -> None:
        world = self._world
        for name in world.nodes.group(key).keys() | world.records.nodes.group(key).keys():
            self._wake_node(key.sibling(name))

    def _pass_on_request(self, cluster: NodeCluster) -> None:
        key, request = cluster.key, cluster.reconcile_request
        handled = self._requests.get(key, cluster.status.last_handled_reconcile_at)
        self._requests[key] = request
        if request not in (None, handled):
            for name in self._world.nodes.group(key):
                self._request_node(key.sibling(name))

    async def _replan(self, cluster: NodeCluster) -> bool:
        """Return whether there is a plan for the cluster as it is now."""
        key, previous = cluster.key, self._world.plans.get(cluster.key)
        self._outdated.discard(key)
        try:
            plan = self._world.plans[key] = await Planner(self._world, cluster).plan()
        except OvertakenError:
            self._outdated.add(key)
            return False
        except ApiError as error:
            self._outdated.add(key)
            if not (error.transient or isinstance(error, ConflictError)):
                await self._stall(cluster, Problem("PlanningFailed", str(error)))
            raise
        except NodemeshError as error:
            await self._stall(cluster, Problem("KeysUnavailable", str(error)))
            return False
        except Exception as error:
            await self._stall(cluster, Problem("PlanningFailed", one_line(repr(error), 500)))
            raise
        self._world.stalls.pop(key, None)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if due := plan.recheck:
            delay = (due - datetime.now(UTC)).total_seconds()
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.replan, key)
        self._pass_on_request(cluster)
        self._wake(key)
        self._on_plan(key, previous)
        return True

    async def _stall(self, cluster: NodeCluster, problem: Problem) -> None:
        world, key = self._world, cluster.key
        self._outdated.add(key)
        if world.stalls.get(key) != problem:
            world.stalls[key] = problem
            self._wake(key)
            self._on_plan(key, world.plans.get(key))
        latest = world.clusters.get(key) or cluster
        await world.clusters.write_status(latest, unplanned(latest, problem, datetime.now(UTC)))

    async def _publish(self, cluster: NodeCluster) -> float | None:
        world, key = self._world, cluster.key
        nodes, plan = world.nodes.group(key), world.plans[key]
        wait = self._written.get(key, 0) + _PROGRESS_EVERY - time.monotonic()
        if wait > 0 and still_applying(
            cluster, plan, nodes, lambda name: world.presence.reachable(key.sibling(name))
        ):
            return wait
        reachable = {name for name in nodes if world.presence.reachable(key.sibling(name))}
        records = world.records.nodes.group(key)
        reconnecting = {name for name in reachable if not world.session(key.sibling(name))}
        now = datetime.now(UTC)
        status = describe_cluster(cluster, plan, nodes, records, reachable, reconnecting, now)
        absent = world.records.services.group(key).keys() - world.services.group(key).keys()
        status = status.but(
            last_handled_reconcile_at=self._requests.get(key), absent_services=listed(absent)
        )
        if status == cluster.status:
            return None
        if wait > 0 and status.but(nodes=cluster.status.nodes) == cluster.status:
            return wait
        await world.clusters.write_status(cluster, status)
        self._written[key] = time.monotonic()
        return None

    async def _dissolve(self, cluster: NodeCluster) -> None:
        records, key = self._world.records, cluster.key

        def dismiss(record: NodeRecord) -> NodeRecord:
            return record.leaving() if record.cluster == key.name else record

        members = [name for name, record in records.nodes.group(key).items() if record.membership]
        if members and cluster.spec.deletion_policy is DeletionPolicy.ORPHAN:
            await records.clusters.update(key, lambda record: replace(record, orphaned=True))
        else:
            await records.nodes.update_all({key.sibling(name): dismiss for name in members})
            await departures.erase_cluster(self._world, key)
        await self._world.clusters.set_finalizer(cluster, present=False)


def _same_spec(one: NodeCluster, other: NodeCluster) -> bool:
    first, second = one.metadata, other.metadata
    return (first.uid, first.generation) == (second.uid, second.generation)
