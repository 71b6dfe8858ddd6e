"""Which hosts are upgraded next. Whether the cluster can spare them is for the budget to say."""

from collections import defaultdict
from collections.abc import Mapping, Set
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from nodemesh.api.cluster import NodeCluster
from nodemesh.errors import some
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import UpgradeRecord, UpgradeRun
from nodemesh.planning.core.windows import windows_of
from nodemesh.planning.disruption.budget import Budget, Limit
from nodemesh.planning.disruption.record import Impact
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.upgrades.outcomes import (
    Observations,
    attempt_at,
    converged_bundle,
    state_of,
)
from nodemesh.planning.upgrades.release import Bundle
from nodemesh.planning.upgrades.standing import PENDING, standings
from nodemesh.protocol import codec
from nodemesh.protocol.upgrades import UpgradeOrder

OWNER = "an agent upgrade"


class Dispatch(NamedTuple):
    record: UpgradeRecord
    held_back: str | None = None  # Why the next host has not started.


def cluster_obstacle(cluster: NodeCluster, plan: Plan, now: datetime) -> str | None:
    """Why no host may start now, whatever its own state."""
    if cluster.spec.agent_upgrades is None:
        return "the cluster asks for no upgrades"
    if cluster.invalid:
        return f"the NodeCluster is invalid: {cluster.invalid}"
    if cluster.spec.suspend or plan.suspended:
        return "the cluster is suspended"
    if plan.canaries is not None:
        return "a change of the network is on trial"
    return windows_of(cluster, now).obstacle


def start_hosts(
    record: UpgradeRecord, seen: Observations, budget: Budget, backing_off: Set[str] = frozenset()
) -> Dispatch:
    """Give the budget back the hosts that are finished, and take the next ones."""
    budget.keep(OWNER, record.in_progress)
    if seen.obstacle or any(f.halts(seen.release.hashes) for f in record.failures.values()):
        return Dispatch(record)
    candidates: dict[str, Bundle] = {}
    passed_over: defaultdict[str, list[str]] = defaultdict(list)
    for node, standing in standings(seen.hosts, record, seen.release).items():
        if standing.due is None or node in backing_off:
            continue
        if obstacle := _host_obstacle(node, standing.due, record, seen):
            passed_over[obstacle].append(node)
        else:
            candidates[node] = standing.due
    # Each architecture's bundle goes to one host alone, before any other host gets it.
    bundles = {run.bundle for run in record.in_progress.values()}
    bundles |= {bundle.hash for bundle in candidates.values()}
    at_once = seen.spec.max_unavailable if bundles <= set(record.proven) else 1
    limit = Limit("agentUpgrades", seen.hosts.keys(), at_once)
    order = sorted(candidates, key=lambda node: candidates[node].hash in record.proven)
    turn = budget.start(OWNER, order, Impact.RESTART, [limit])
    started = {n: _new_run(seen.hosts[n], candidates[n], seen.deadline) for n in turn.started}
    record = replace(record, in_progress=record.in_progress | started)
    causes = [f"{obstacle}: {some(nodes)}" for obstacle, nodes in passed_over.items()]
    return Dispatch(record, "; ".join(filter(None, [turn.waiting, *causes])) or None)


def _host_obstacle(
    node: str, bundle: Bundle, record: UpgradeRecord, seen: Observations
) -> str | None:
    host, interruptions = seen.hosts[node], record.interruptions.get(node)
    if host.report is None:
        return "offline"
    # A host that cannot converge would fail any release's trial.
    if converged_bundle(host) in (None, bundle.hash):
        return "not converged"
    if interruptions and seen.now < interruptions.retry_at:
        return "to be tried again shortly"
    return None


def _new_run(host: HostView, bundle: Bundle, deadline: datetime) -> UpgradeRun:
    """The order's id differs from the host's last, and is the same if it must be chosen again."""
    last = state_of(host).attempt
    return UpgradeRun(codec.digest([bundle.hash, last and last.id], 12), bundle.hash, deadline)


def pending_hosts(record: UpgradeRecord, seen: Observations) -> set[str]:
    found = standings(seen.hosts, record, seen.release)
    return {node for node, standing in found.items() if standing.reason in PENDING}


def orders_due(record: UpgradeRecord, seen: Observations) -> Mapping[str, UpgradeOrder]:
    """The recorded orders of which their connected hosts have not heard."""
    bundles = {bundle.hash: bundle for bundle in seen.release.bundles.values()}
    return {
        node: UpgradeOrder(
            run.order, bundle.version, bundle.archive, round(seen.spec.timeout.total_seconds())
        )
        for node, run in record.in_progress.items()
        if (bundle := bundles.get(run.bundle))
        if seen.hosts[node].report and not attempt_at(seen.hosts[node], run.order)
    }
