"""Which hosts a deployment starts on next, and how it stands."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.deployment import (
    DeploymentPhase,
    HostDeployment,
    HostDeploymentSpec,
    HostDeploymentStatus,
    HostFailure,
)
from nodemesh.errors import one_line, some
from nodemesh.planning.core import references
from nodemesh.planning.core.records import DeploymentRecord, HostRun
from nodemesh.planning.core.selectors import select
from nodemesh.planning.quorum.steps import majority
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

_LISTED_FAILURES = 20
_LISTED_IN_PROGRESS = 100
_REBOOT_ALLOWANCE = timedelta(minutes=5)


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


@dataclass(frozen=True)
class QuorumHealth:
    voters: Set[str] = frozenset()
    learners: Set[str] = frozenset()
    healthy: Set[str] = frozenset()  # Of the voters.
    changing: bool = False  # An agent may be carrying out a step.

    def obstacle(self, node: str, available: Set[str]) -> str | None:
        """Why the quorum cannot spare this node. The step may be a learner's promotion."""
        if self.changing and node in self.voters | self.learners:
            return "the quorum is changing, or restarting a member"
        left = (self.voters & self.healthy & available) - {node}
        if node in self.voters and len(left) < majority(len(self.voters)):
            return f"only {len(left)} of the quorum's {len(self.voters)} voters would be left"
        return None


class Dispatcher:
    """Starts hosts for all of a cluster's deployments, so that their limits hold together."""

    def __init__(
        self,
        specs: Mapping[str, HostDeploymentSpec],
        records: Mapping[str, DeploymentRecord],
        hosts: Hosts,
        quorum: QuorumHealth,
    ) -> None:
        self.records = dict(records)
        self.held_back: dict[str, str] = {}  # By deployment: why its next host cannot start.
        self._specs, self._hosts, self._quorum = specs, hosts, quorum
        self._selected = {name: set(selected(spec, hosts)) for name, spec in specs.items()}

    def start_hosts(self, name: str, now: datetime, backing_off: Set[str] = frozenset()) -> None:
        """Add hosts to `records[name]`. To take that back, put the earlier record there."""
        spec, record = self._specs[name], self.records[name]
        if spec.suspend or record.failures:
            return
        host_run = HostRun(spec.revision, now + 3 * spec.timeout + _REBOOT_ALLOWANCE)
        busy = busy_hosts(self.records, self._hosts)
        for node in sorted(
            self._selected[name] - {*record.updated, *record.in_progress, *backing_off}
        ):
            if obstacle := self._obstacle(name, node, busy):
                self.held_back.setdefault(name, f"{node} waits: {obstacle}")
            else:
                busy.add(node)
                record = self.records[name] = replace(
                    record, in_progress=record.in_progress | {node: host_run}
                )

    def _obstacle(self, name: str, node: str, busy: Set[str]) -> str | None:
        if (report := self._hosts[node].report) is None:
            return "it is not connected"
        if report.liveness is None:
            return "it has not joined the mesh yet"
        if Permission.HOST_DEPLOYMENTS not in self._hosts[node].member.permissions:
            return "its agent does not run with `--allow host-deployments`"
        if node in busy:
            return "another deployment is running there"
        for other, chosen in self._selected.items():
            counts = other == name or (node in chosen and self.records[other].in_progress)
            if counts and len(busy & chosen) >= self._specs[other].max_unavailable:
                return f"maxUnavailable of {other} is reached"
        # A voter that is no longer among the hosts is leaving, perhaps in mid-deployment.
        staying = {voter for voter in self._quorum.voters if voter in self._hosts}
        return self._quorum.obstacle(node, staying - busy)


def _phase(
    spec: HostDeploymentSpec,
    record: DeploymentRecord,
    chosen: list[str],
    held_back: str | None,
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
        return DeploymentPhase.COMPLETE, ready("Complete", f"{done} hosts have this revision")
    if spec.suspend:
        return DeploymentPhase.SUSPENDED, unready("Suspended", "no further host is started")
    if refusals:
        reason, message = "HostRefused", f"the order will be sent again; {some(refusals, 3)}"
    elif record.in_progress:
        reason, message = "Updating", f"in flight: {some(sorted(record.in_progress))}"
    else:
        reason, message = "Waiting", held_back or "the cluster is suspended"
    return DeploymentPhase.PROGRESSING, reconciling(reason, message)


def describe_deployment(
    deployment: HostDeployment,
    record: DeploymentRecord,
    hosts: Hosts,
    problem: Problem | None,
    held_back: str | None,
    now: datetime,
    *,
    unknown_nodes: Problem | None = None,
    refusals: Sequence[str] = (),
) -> HostDeploymentStatus:
    chosen = [] if deployment.invalid else selected(deployment.spec, hosts)
    if problem := problem or (None if chosen else unknown_nodes):
        phase, findings = DeploymentPhase.PENDING, problem.findings()
    else:
        phase, findings = _phase(deployment.spec, record, chosen, held_back, sorted(refusals))
    findings += references.as_findings(unknown_nodes)
    failures = sorted(record.failures.items())[:_LISTED_FAILURES]
    status = HostDeploymentStatus(
        phase=phase,
        selected=len(chosen),
        updated=len(set(record.updated) & set(chosen)),
        failed=len(record.failures),
        in_flight=tuple(sorted(record.in_progress)[:_LISTED_IN_PROGRESS]) or None,
        failures=tuple(HostFailure(node=node, message=text) for node, text in failures) or None,
    )
    return stamp(status, deployment, findings, now)
