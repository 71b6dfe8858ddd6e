"""Which hosts a deployment starts on next, and how it stands."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice

from msgspec.structs import replace

from nodemesh.api.deployment import (
    DeploymentPhase,
    HostDeployment,
    HostDeploymentSpec,
    HostDeploymentStatus,
    HostFailure,
    HostLoss,
)
from nodemesh.errors import one_line, some
from nodemesh.planning.core import references
from nodemesh.planning.core.records import DeploymentRecord, HostRun
from nodemesh.planning.core.selectors import select
from nodemesh.planning.core.windows import Windows
from nodemesh.planning.disruption.budget import Budget, Limit
from nodemesh.planning.disruption.record import DisruptionRecord, Impact, Stage
from nodemesh.planning.services.scheduling import Hosts, HostView
from nodemesh.planning.status.conditions import (
    Finding,
    Problem,
    ready,
    reconciling,
    stalled,
    stamp,
    unready,
)
from nodemesh.protocol.deployments import Job, Order
from nodemesh.protocol.steps import Permission

_LISTED_FAILURES = _LISTED_LOSSES = 20
_LISTED_IN_PROGRESS = 100
_REBOOT_ALLOWANCE = timedelta(minutes=5)
_OWNER = "the deployment "
_NOT_ALLOWED = "its agent does not run with `--allow host-deployments`"


def order_for(name: str, spec: HostDeploymentSpec) -> Order:
    seconds = spec.timeout.total_seconds()
    return Order(
        name, spec.revision, spec.apply, seconds, spec.health_check or (), spec.rollback or ()
    )


def selected(spec: HostDeploymentSpec, hosts: Hosts) -> list[str]:
    traits = {n: host.member.traits for n, host in hosts.items()}
    return [name for name in select(spec.selector, traits) if not traits[name].maintenance]


def job_of(host: HostView | None, name: str, revision: str | None) -> Job | None:
    """The host's job for this revision of a deployment, if it reports one."""
    job = host.report.jobs.get(name) if host and host.report else None
    return job if job and job.revision == revision else None


def busy_hosts(records: Mapping[str, DeploymentRecord], hosts: Hosts) -> set[str]:
    """The hosts that a deployment may take down at any moment, also past its deadline."""
    reports = ((node, host.report) for node, host in hosts.items() if host.report)
    return {node for node, report in reports if any(j.running for j in report.jobs.values())} | {
        node
        for name, record in records.items()
        for node, run in record.in_progress.items()
        if job_of(hosts.get(node), name, run.revision) is None
    }


def update_record(
    name: str,
    record: DeploymentRecord,
    revision: str | None,
    hosts: Hosts,
    now: datetime,
    sending: Set[str] = frozenset(),
) -> DeploymentRecord:
    """Take in what hosts report. `revision` is None once the deployment is deleted.

    `sending` are the hosts whose report may not show an order yet that is on its way to them.
    """
    fresh = record.revision != revision
    updated = set() if fresh else set(record.updated) & hosts.keys()
    failures = {} if fresh else {n: text for n, text in record.failures.items() if n in hosts}
    in_progress = {}
    for node, run in record.in_progress.items():
        job = job_of(hosts.get(node), name, run.revision)
        if node not in hosts or (job and not job.running):
            continue
        # An order of an earlier revision that the host never got is dropped.
        wanted = run.revision == revision or job or node in sending or not hosts[node].report
        if wanted and now < run.deadline:
            in_progress[node] = run
        elif run.revision == revision:
            failures[node] = "the host did not finish in time; see its agent's log"
    for node in (n for n, host in hosts.items() if host.report and n not in in_progress):
        job = job_of(hosts[node], name, revision)
        updated.discard(node)
        if job and job.stage == "done":
            updated.add(node)
            failures.pop(node, None)
        elif job and job.stage == "failed":
            failures[node] = one_line(job.message, 1000)
    return DeploymentRecord(record.cluster, revision, tuple(sorted(updated)), failures, in_progress)


def owner_of(name: str) -> str:
    """How the disruption budget knows a deployment."""
    return _OWNER + name


def holding_hosts(record: DisruptionRecord) -> set[str]:
    """The deployments that have taken a host. Some may have been deleted since."""
    owners = (e.owner for e in record.hosts.values() if e.stage is not Stage.RECOVERING)
    return {owner.removeprefix(_OWNER) for owner in owners if owner.startswith(_OWNER)}


def impact_of(spec: HostDeploymentSpec) -> Impact:
    return Impact.DRAIN if spec.drain else Impact.REBOOT


def losses(spec: HostDeploymentSpec, nodes: Iterable[str], budget: Budget) -> Iterator[HostLoss]:
    """What the cluster cannot spare on these hosts."""
    for node in sorted(nodes):
        for message in budget.ask(node, impact_of(spec)).losses:
            yield HostLoss(node=node, message=message)


@dataclass(frozen=True)
class Standing:
    """What the budget has said of one deployment."""

    waiting: str | None = None  # Why its next host has not started.
    recovering: str | None = None  # What a host that it has finished with still waits for.
    losses: tuple[HostLoss, ...] = ()
    next_window: datetime | None = None


class Dispatcher:
    """Starts hosts for all of a cluster's deployments, so that their limits hold together."""

    def __init__(
        self,
        specs: Mapping[str, HostDeploymentSpec],
        records: Mapping[str, DeploymentRecord],
        budget: Budget,
        windows: Windows,
    ) -> None:
        self.records = dict(records)
        self._specs, self._budget, self._windows = specs, budget, windows
        self._hosts = budget.fleet.hosts
        self._selected = {name: set(selected(spec, self._hosts)) for name, spec in specs.items()}
        for name, record in records.items():
            budget.keep(owner_of(name), record.in_progress, Impact.REBOOT)

    def start_hosts(
        self, name: str, now: datetime, backing_off: Set[str] = frozenset(), *, paused: bool = False
    ) -> Standing:
        """Add hosts to `records[name]`. Each deployment needs this call, even a deleted one."""
        spec, record, owner = self._specs.get(name), self.records[name], owner_of(name)
        if spec is None:
            self._budget.start(owner, (), Impact.REBOOT)
            return Standing()
        pending = self._selected[name] - set(record.updated)
        due = pending - {*record.in_progress, *backing_off}
        if paused or spec.suspend or record.failures:
            due = set()
        closed = self._windows.obstacle if due else None
        allowed = {node for node in due if self._allows_deployments(node) and not closed}
        turn = self._budget.start(owner, sorted(allowed), impact_of(spec), self._limits(name))
        run = HostRun(spec.revision, now + 3 * spec.timeout + _REBOOT_ALLOWANCE)
        started = dict.fromkeys(turn.started, run)
        self.records[name] = replace(record, in_progress=record.in_progress | started)
        forbidden = (f"{node} waits: {_NOT_ALLOWED}" for node in sorted(due - allowed))
        return Standing(
            closed or turn.waiting or next(forbidden, None),
            next(iter(self._budget.recovering(owner)), None),
            tuple(islice(losses(spec, pending, self._budget), _LISTED_LOSSES)),
            self._windows.next_opens if closed else None,
        )

    def _allows_deployments(self, node: str) -> bool:
        return Permission.HOST_DEPLOYMENTS in self._hosts[node].member.permissions

    def _limits(self, name: str) -> list[Limit]:
        """Its own, and those of the other deployments that are at work."""
        at_work = {name, *holding_hosts(self._budget.record)} & self._specs.keys()
        return [
            Limit(n, self._selected[n], self._specs[n].max_unavailable) for n in sorted(at_work)
        ]


def _phase(
    spec: HostDeploymentSpec,
    record: DeploymentRecord,
    chosen: list[str],
    standing: Standing,
    refusals: list[str],
) -> tuple[DeploymentPhase, list[Finding]]:
    done = len(set(record.updated) & set(chosen))
    if record.failures:
        message = f"failed on {some(sorted(record.failures))}; a new revision resumes the rollout"
        return DeploymentPhase.HALTED, stalled("HostFailed", message)
    if not chosen:
        message = "the selector selects no member that has connected"
        return DeploymentPhase.PENDING, reconciling("NoHosts", message)
    if done == len(chosen) and not record.in_progress:
        if standing.recovering:
            return DeploymentPhase.PROGRESSING, reconciling("Recovering", standing.recovering)
        return DeploymentPhase.COMPLETE, ready("Complete", f"{done} hosts have this revision")
    if spec.suspend:
        return DeploymentPhase.SUSPENDED, unready("Suspended", "no further host is started")
    if refusals:
        reason, message = "HostRefused", f"the order will be sent again; {some(refusals, 3)}"
    elif record.in_progress:
        reason, message = "Updating", f"in flight: {some(sorted(record.in_progress))}"
    else:
        reason, message = "Waiting", standing.waiting or "the cluster is suspended"
    return DeploymentPhase.PROGRESSING, reconciling(reason, message)


def describe_deployment(
    deployment: HostDeployment,
    record: DeploymentRecord,
    hosts: Hosts,
    problem: Problem | None,
    standing: Standing,
    now: datetime,
    *,
    unknown_nodes: Problem | None = None,
    refusals: Sequence[str] = (),
) -> HostDeploymentStatus:
    chosen = [] if deployment.invalid else selected(deployment.spec, hosts)
    if problem := problem or (None if chosen else unknown_nodes):
        phase, findings = DeploymentPhase.PENDING, problem.findings()
    else:
        phase, findings = _phase(deployment.spec, record, chosen, standing, sorted(refusals))
    findings += references.as_findings(unknown_nodes)
    failures = sorted(record.failures.items())[:_LISTED_FAILURES]
    status = HostDeploymentStatus(
        phase=phase,
        selected=len(chosen),
        updated=len(set(record.updated) & set(chosen)),
        failed=len(record.failures),
        in_flight=tuple(sorted(record.in_progress)[:_LISTED_IN_PROGRESS]) or None,
        failures=tuple(HostFailure(node=node, message=text) for node, text in failures) or None,
        cannot_spare=standing.losses or None,
        next_window=standing.next_window,
    )
    return stamp(status, deployment, findings, now)
