"""Which hosts a deployment starts on next, and how it stands."""

from collections.abc import Mapping, Set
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
from nodemesh.planning.core.selectors import matches
from nodemesh.planning.quorum.steps import majority
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.status.conditions import (
    Finding,
    Problem,
    ready,
    reconciling,
    stalled,
    stamp,
    unready,
)
from nodemesh.protocol.deployments import Order
from nodemesh.protocol.steps import Permission

Hosts = Mapping[str, HostView]

_LISTED_FAILURES = 20
_LISTED_IN_PROGRESS = 100
_REBOOT_ALLOWANCE = timedelta(minutes=5)


def order_for(name: str, spec: HostDeploymentSpec) -> Order:
    seconds = spec.timeout.total_seconds()
    return Order(
        name, spec.revision, spec.apply, seconds, spec.health_check or (), spec.rollback or ()
    )


def selected(spec: HostDeploymentSpec, hosts: Hosts) -> list[str]:
    traits = {name: host.member.traits for name, host in hosts.items()}
    return sorted(
        n for n, t in traits.items() if not t.maintenance and matches(spec.selector, n, t)
    )


def absorb(
    name: str, record: DeploymentRecord, revision: str | None, hosts: Hosts, now: datetime
) -> DeploymentRecord:
    """Take in what hosts report. `revision` is None once the deployment is deleted."""
    fresh = record.revision != revision
    updated = set() if fresh else set(record.updated) & hosts.keys()
    failures = {} if fresh else {n: text for n, text in record.failures.items() if n in hosts}
    in_progress = {node: host_run for node, host_run in record.in_progress.items() if node in hosts}
    for node, host in hosts.items():
        job, host_run = host.report.jobs.get(name) if host.report else None, in_progress.get(node)
        if host_run and job and job.revision == host_run.revision and not job.running:
            del in_progress[node]
        elif host_run and host_run.deadline <= now:
            del in_progress[node]
            if host_run.revision == revision:
                failures[node] = "the host did not finish in time; see its agent's log"
        elif host_run and host.report and host_run.revision not in (revision, job and job.revision):
            del in_progress[node]  # It never got the order, and the revision has changed since.
        if host.report is None or node in in_progress:
            continue
        updated.discard(node)
        if job and job.revision == revision and job.stage == "done":
            updated.add(node)
            failures.pop(node, None)
        elif job and job.revision == revision and job.stage == "failed":
            failures[node] = one_line(job.message, 1000)
    return DeploymentRecord(record.cluster, revision, tuple(sorted(updated)), failures, in_progress)


@dataclass(frozen=True)
class Situation:
    hosts: Hosts
    voters: Set[str]
    healthy_voters: Set[str]


class Dispatcher:
    """Starts hosts for all of a cluster's deployments, so that their limits hold together."""

    def __init__(
        self,
        specs: Mapping[str, HostDeploymentSpec],
        records: Mapping[str, DeploymentRecord],
        context: Situation,
    ) -> None:
        self.records = dict(records)
        self.held_back: dict[str, str] = {}  # By deployment: why its next host cannot start.
        self._specs, self._context = specs, context
        self._selected = {name: set(selected(spec, context.hosts)) for name, spec in specs.items()}
        self._busy = {node for record in records.values() for node in record.in_progress}
        for node, host in context.hosts.items():
            if host.report and any(job.running for job in host.report.jobs.values()):
                self._busy.add(node)

    def start_hosts(self, name: str, now: datetime) -> None:
        spec, record = self._specs[name], self.records[name]
        if spec.suspend or record.failures:
            return
        host_run = HostRun(spec.revision, now + 3 * spec.timeout + _REBOOT_ALLOWANCE)
        for node in sorted(self._selected[name] - set(record.updated) - record.in_progress.keys()):
            if obstacle := self._obstacle(name, node):
                self.held_back.setdefault(name, f"{node} waits: {obstacle}")
            else:
                self._busy.add(node)
                record = self.records[name] = replace(
                    record, in_progress=record.in_progress | {node: host_run}
                )

    def _obstacle(self, name: str, node: str) -> str | None:
        context = self._context
        if (report := context.hosts[node].report) is None:
            return "it is not connected"
        if report.liveness is None:
            return "it has not joined the mesh yet"
        if Permission.HOST_DEPLOYMENTS not in context.hosts[node].member.permissions:
            return "its agent does not run with `--allow host-deployments`"
        if node in self._busy:
            return "another deployment is running there"
        for other, chosen in self._selected.items():
            counts = other == name or (node in chosen and self.records[other].in_progress)
            if counts and len(self._busy & chosen) >= self._specs[other].max_unavailable:
                return f"maxUnavailable of {other} is reached"
        left = context.healthy_voters - self._busy - {node}
        if node in context.voters and len(left) < majority(len(context.voters)):
            return f"only {len(left)} of the quorum's {len(context.voters)} voters would be left"
        return None


def _phase(
    spec: HostDeploymentSpec, record: DeploymentRecord, chosen: list[str], held_back: str | None
) -> tuple[DeploymentPhase, list[Finding]]:
    done = len(set(record.updated) & set(chosen))
    if record.failures:
        message = f"failed on {some(sorted(record.failures))}; a new revision resumes the rollout"
        return DeploymentPhase.HALTED, stalled("HostFailed", message)
    if not chosen:
        return DeploymentPhase.PENDING, reconciling(
            "NoHosts", "the selector selects no member that has connected"
        )
    if done == len(chosen) and not record.in_progress:
        return DeploymentPhase.COMPLETE, ready("Complete", f"{done} hosts have this revision")
    if spec.suspend:
        return DeploymentPhase.SUSPENDED, unready("Suspended", "no further host is started")
    if record.in_progress:
        return DeploymentPhase.PROGRESSING, reconciling(
            "Updating", f"in flight: {some(sorted(record.in_progress))}"
        )
    return DeploymentPhase.PROGRESSING, reconciling(
        "Waiting", held_back or "the cluster is suspended"
    )


def describe_deployment(
    deployment: HostDeployment,
    record: DeploymentRecord,
    hosts: Hosts,
    problem: Problem | None,
    held_back: str | None,
    now: datetime,
    *,
    unknown_nodes: Problem | None = None,
) -> HostDeploymentStatus:
    generation = deployment.metadata.generation
    chosen = [] if deployment.invalid else selected(deployment.spec, hosts)
    if problem := problem or (None if chosen else unknown_nodes):
        phase, findings = DeploymentPhase.PENDING, problem.findings()
    else:
        phase, findings = _phase(deployment.spec, record, chosen, held_back)
    findings += references.as_findings(unknown_nodes)
    failures = sorted(record.failures.items())[:_LISTED_FAILURES]
    return HostDeploymentStatus(
        observed_generation=generation,
        conditions=stamp(findings, deployment.status, generation, now),
        phase=phase,
        selected=len(chosen),
        updated=len(set(record.updated) & set(chosen)),
        failed=len(record.failures),
        in_flight=tuple(sorted(record.in_progress)[:_LISTED_IN_PROGRESS]) or None,
        failures=tuple(HostFailure(node=node, message=text) for node, text in failures) or None,
    )
