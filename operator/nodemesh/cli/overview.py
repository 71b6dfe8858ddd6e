"""A cluster on one screen, problems first."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nodemesh.api.base import Resource, Truth
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.job import NodeJob
from nodemesh.api.keys import KEY_ROTATION_PENDING
from nodemesh.api.node import CAN_SWITCH_OFF, Node
from nodemesh.api.service import SETTINGS_CURRENT, VOLUMES_IN_USE, NodeService
from nodemesh.api.upgrades import AGENT_UP_TO_DATE, AGENTS_UP_TO_DATE, UpgradePhase
from nodemesh.cli.output import paint, table
from nodemesh.errors import one_line, some
from nodemesh.planning.status.conditions import READY

_MAX_ROWS = 12
# These reasons of a NodeCluster only repeat what its Nodes or its quorum report.
_SUMMARY_REASONS = ("NodesFailed", "NodesPending", "Applying", "Unreachable", "QuorumNotReady")
# A job is not ready for these reasons, and nothing is wrong with it.
_NO_PROBLEM = ("Running", "Suspended")
_UPGRADES_GO_ON = ("Upgrading", "Waiting")


def _why_not_ready(resource: Resource) -> tuple[str, str] | None:
    """Return a reason and a message, or None if the object is ready."""
    ready = resource.status.condition(READY)
    if ready is None or resource.status.observed_generation != resource.metadata.generation:
        return (
            "Unseen",
            "the operator has yet to act on this spec; if that lasts, check that it runs",
        )
    return None if ready.status is Truth.TRUE else (ready.reason, ready.message)


def _section(header: str, rows: Iterable[tuple[Resource, list[object]]]) -> Iterator[str]:
    rows = sorted(rows, key=lambda row: (_why_not_ready(row[0]) is None, row[0].metadata.name))
    cells = [
        [found.metadata.name, *("-" if cell is None else str(cell) for cell in rest)]
        for found, rest in rows[:_MAX_ROWS]
    ]
    if rows:
        yield from ["", *table(header.split(), cells)]
    if rest := Counter((_why_not_ready(found) or ["ready"])[0] for found, _ in rows[_MAX_ROWS:]):
        counts = ", ".join(f"{count} {one_line(reason)}" for reason, count in rest.most_common())
        yield f"and {rest.total()} more: {counts}"


@dataclass(frozen=True)
class Overview:
    cluster: NodeCluster
    nodes: Sequence[Node]
    services: Sequence[NodeService]
    deployments: Sequence[HostDeployment]
    jobs: Sequence[NodeJob] = ()

    def _problems(self) -> list[tuple[tuple[str, str, str], list[str]]]:
        """Objects with the same problem share one entry."""
        found: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        status, name = self.cluster.status, self.cluster.metadata.name
        own = [_why_not_ready(self.cluster)] + [
            (c.reason, c.message)
            for c in status.conditions
            if c.type not in (READY, "Reconciling", "Stalled")
            if (c.status is Truth.TRUE) == (c.type in ("Suspended", "QuorumWarning"))
            if not (c.type == AGENTS_UP_TO_DATE and c.reason in _UPGRADES_GO_ON)
        ]
        if status.pending_leaves:
            own.append(("LeaveOwed", f"yet to leave: {some(list(status.pending_leaves))}"))
        if absent := [*(status.absent_nodes or ()), *(status.absent_services or ())]:
            message = (
                f"kept on hosts with no object: {some(absent)}; create each, and then delete it"
            )
            own.append(("Absent", message))
        for why in own:
            if why and why[0] not in _SUMMARY_REASONS:
                found["NodeCluster", *why] = [name]
        members = (node for node in self.nodes if not node.spec.maintenance)
        jobs = (job for job in self.jobs if (_why_not_ready(job) or [""])[0] not in _NO_PROBLEM)
        for resource in (*members, *self.services, *jobs, *self.deployments):
            if why := _why_not_ready(resource):
                found[type(resource).__name__, *why].append(resource.metadata.name)
        for service in self.services:
            for c in filter(
                None, map(service.status.condition, (SETTINGS_CURRENT, VOLUMES_IN_USE))
            ):
                found["NodeService", c.reason, c.message].append(service.key.name)
        for resource, reason, message in self._needed_hosts():
            found[type(resource).__name__, reason, message].append(resource.key.name)
        return list(found.items())

    def _needed_hosts(self) -> Iterator[tuple[Resource, str, str]]:
        """What the cluster still needs on hosts that are in maintenance, or are to be updated."""
        for node in self.nodes:
            if (c := node.status.condition(CAN_SWITCH_OFF)) and c.status is Truth.FALSE:
                yield node, c.reason, c.message
        for deployment in self.deployments:
            for loss in deployment.status.cannot_spare or ():
                yield deployment, "CannotBeSpared", f"{loss.node}: {loss.message}"

    def document(self) -> dict[str, object]:
        def brief(found: Resource) -> dict[str, object]:
            return {"name": found.metadata.name, **found.status.document()}

        return {
            "cluster": brief(self.cluster),
            "problems": [
                {"kind": kind, "reason": reason, "message": message, "names": names}
                for (kind, reason, message), names in self._problems()
            ],
            "nodes": [*map(brief, self.nodes)],
            "services": [*map(brief, self.services)],
            "jobs": [*map(brief, self.jobs)],
            "deployments": [*map(brief, self.deployments)],
        }

    def lines(self) -> Iterator[str]:
        status, problems = self.cluster.status, self._problems()
        phase = paint(status.phase or "Unknown", "red" if problems else "green")
        counts = f", {status.nodes.summary} nodes converged" if status.nodes else ""
        yield f"{self.cluster.key}: {phase}, revision {status.desired_revision or 0}{counts}"
        if problems:
            yield from ["", paint("PROBLEMS", "red")]
        for (kind, reason, message), names in problems[:_MAX_ROWS]:
            yield one_line(f"{kind} {some(names, 5)}: {reason}: {message}", 400)
        if problems[_MAX_ROWS:]:
            yield f"and {len(problems) - _MAX_ROWS} more; see -o yaml"
        if quorum := status.quorum:
            learners = f"; learners {some(list(quorum.learners))}" if quorum.learners else ""
            voters = some(list(quorum.voters)) or "none"
            yield from ["", f"quorum: leader {quorum.leader or 'none'}; voters {voters}{learners}"]
        yield from _upgrades(self.cluster)
        if rotation := status.condition(KEY_ROTATION_PENDING):
            yield from ["", one_line(f"key rotation: {rotation.message}", 400)]
        yield from _section("NODE PHASE AGENT ADDRESS REVISION VERSION", map(_node, self.nodes))
        yield from _section("SERVICE READY UPDATED NODES STRATEGY", map(_service, self.services))
        yield from _section("JOB PHASE SCHEDULE SUCCEEDED NEXT", map(_job, self.jobs))
        yield from _section(
            "DEPLOYMENT PHASE REVISION UPDATED FAILED", map(_deployment, self.deployments)
        )


def _upgrades(cluster: NodeCluster) -> Iterator[str]:
    upgrades, condition = cluster.status.agent_upgrades, cluster.status.condition(AGENTS_UP_TO_DATE)
    if upgrades and condition:
        counts = f"{upgrades.summary} hosts run {upgrades.release}, {upgrades.skipped} skipped"
        under_way = upgrades.phase in (UpgradePhase.PROGRESSING, UpgradePhase.WAITING)
        details = condition.message if under_way else counts
        yield from ["", one_line(f"agent upgrades: {upgrades.phase}; {details}", 400)]


def _node(node: Node) -> tuple[Resource, list[object]]:
    status, reachable = node.status, node.status.condition("Reachable")
    phase = f"{status.phase} (maintenance)" if node.spec.maintenance else status.phase
    version, upgrade = status.agent and status.agent.version, status.condition(AGENT_UP_TO_DATE)
    if upgrade and upgrade.status is not Truth.TRUE:
        version = f"{version} ({upgrade.reason})"
    contact = reachable and reachable.reason
    return node, [phase, contact, status.address, status.applied_revision, version]


def _service(service: NodeService) -> tuple[Resource, list[object]]:
    instances = service.status.instances or ()
    ready, updated = sum(i.ready for i in instances), sum(i.updated for i in instances)
    nodes = some(sorted({instance.node for instance in instances}), 4)
    counts, strategy = [f"{n}/{len(instances)}" for n in (ready, updated)], service.status.strategy
    return service, [*counts, nodes or None, strategy and f"{strategy.type} ({strategy.reason})"]


def _job(job: NodeJob) -> tuple[Resource, list[object]]:
    status = job.status
    phase = f"{status.phase} (suspended)" if job.spec.suspend else status.phase
    times = (status.last_success_time, status.next_schedule_time)
    return job, [phase, job.spec.schedule, *(t and f"{t:%Y-%m-%d %H:%M} UTC" for t in times)]


def _deployment(found: HostDeployment) -> tuple[Resource, list[object]]:
    status = found.status
    updated = f"{status.updated or 0}/{status.selected or 0}"
    return found, [status.phase, found.spec.revision, updated, status.failed]
