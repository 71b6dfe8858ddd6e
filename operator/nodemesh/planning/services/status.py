"""A NodeService's instances and conditions."""

from collections.abc import Mapping, Set
from datetime import datetime

from nodemesh.api.service import InstanceStatus, NodeService, NodeServiceStatus
from nodemesh.errors import one_line, some
from nodemesh.planning.core import references
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.services import strategy
from nodemesh.planning.status.conditions import (
    READY,
    Finding,
    Problem,
    behind,
    ready,
    reconciling,
    stalled,
    stamp,
    unready,
)
from nodemesh.protocol.report import ACME, Report
from nodemesh.protocol.services import service_user, user_id

_REFUSED = "RefusedOnHost"
_CERTIFIED = "CertificatesIssued"


def _instance(
    key: str, record: ServiceRecord, report: Report | None, last: InstanceStatus | None
) -> InstanceStatus:
    placed = record.instances[key]
    state = report.instances.get(key) if report else None
    healthy, restarts, message = False, 0, "its host is not connected"
    if placed.waiting:
        message = "it waits for the instance that it replaces to stop"
    elif placed.dismissed:
        message = "it is stopping" if report else "it is to stop, but its host is not connected"
    elif placed.retiring:
        message = "it is draining"
    elif state:
        healthy, restarts, message = state.ready, state.restarts, state.message
    elif report:
        message = "its host has yet to start it"
    elif last:
        healthy, restarts, message = last.ready, last.restarts, last.message or ""
    return InstanceStatus(
        id=key,
        node=placed.node,
        address=str(placed.address),
        ready=healthy,
        updated=placed.version == record.version,
        restarts=restarts,
        message=one_line(message, 300) or None,
    )


def _too_few_nodes(service: NodeService, plan: Plan, active: list[InstanceStatus]) -> list[Finding]:
    schedule = plan.schedules[service.metadata.name]
    wanted, candidates = schedule.wanted, schedule.candidates
    if service.spec.external:
        message = "spec.external selects no member that has connected and is not in maintenance"
    elif candidates >= wanted:
        message = f"{candidates} nodes match, but fewer than {wanted} are connected and have room"
    else:
        message = (
            f"{wanted} replicas need as many nodes, but only {candidates} match the placement, "
            "run their agent with `--allow services` and are not in maintenance"
        )
    problem = Problem("TooFewNodes", message)
    if service.spec.external or candidates < wanted:
        problem = plan.unknown_nodes(service.spec) or problem
    staying = [instance.node for instance in active if instance.node not in schedule.targets]
    meanwhile = f"; meanwhile it stays on {some(staying, 5)}" if staying else ""
    return reconciling(problem.reason, problem.message + meanwhile)


def _progress(service: NodeService, plan: Plan, instances: list[InstanceStatus]) -> list[Finding]:
    schedule = plan.schedules[service.metadata.name]
    placed = schedule.record.instances
    active = [instance for instance in instances if not placed[instance.id].retiring]
    outdated = any(not instance.updated for instance in active)
    choice = strategy.choose(service.spec, placed.values())
    if any(instance.waiting for instance in placed.values()):
        old = next((i for i in instances if placed[i.id].retiring), None)
        progress = f"; on {old.node} {old.message}" if old else ""
        return reconciling("RollingOut", choice.message + progress)
    if bad := next((i for i in active if not i.ready and (i.updated or not outdated)), None):
        reason = "RolloutWaiting" if outdated else "InstancesNotReady"
        return reconciling(reason, f"the instance on {bad.node} is not ready: {bad.message}")
    needed = max(schedule.wanted, 1) if service.spec.external else schedule.wanted
    if min(len(active), len(schedule.targets)) < needed:
        return _too_few_nodes(service, plan, active)
    if schedule.lagging and (outdated or len(active) > schedule.wanted):
        nodes = some(list(schedule.lagging), 5)
        message = f"an old instance stays until the new one is applied on {nodes}"
        return reconciling("ProxyPending", f"{message}; see each Node's status")
    if outdated or len(instances) > schedule.wanted:
        return reconciling("RollingOut", f"instances are being replaced; {choice.message}")
    return ready("Available", f"{len(instances)} of {schedule.wanted} instances are ready")


def _host_errors(
    service: NodeService, reports: Mapping[str, Report | None], reachable: Set[str]
) -> tuple[Problem | None, list[Finding]]:
    """What a host had to leave out, and the condition for certificates that ACME has not given."""
    name, errors, uncertified = service.metadata.name, [], []
    for node, report in sorted(reports.items()):
        for step, found in sorted(report.service_errors.items()) if report else ():
            if name in found and step == ACME:
                uncertified.append(f"on {node}, {found[name]}; see its log for the cause")
            elif name in found:
                errors.append(f"on {node}, {step}: {found[name]}")
    last = service.status.condition(READY)
    if last and last.reason == _REFUSED and not all(map(reports.get, reachable)):
        errors.append(last.message)  # A host is reconnecting, and its last report stands.
    return (
        Problem(_REFUSED, one_line(errors[0]), lasting=False) if errors else None,
        [Finding(_CERTIFIED, False, "AcmePending", one_line(text)) for text in uncertified[:1]],
    )


def _readiness(
    service: NodeService,
    plan: Plan | None,
    instances: list[InstanceStatus],
    unapplied: str | None,
    host_problem: Problem | None,
) -> list[Finding]:
    name = service.metadata.name
    if service.invalid:
        return stalled("InvalidSpec", service.invalid)
    if plan is None:
        message = f"there is no NodeCluster {service.spec.cluster} in this namespace"
        return reconciling("ClusterNotFound", message)
    if plan.suspended:
        return unready("Suspended", "the cluster is suspended")
    if problem := plan.schedules[name].problem or plan.service_problems.get(name) or host_problem:
        return problem.findings()
    findings = _progress(service, plan, instances)
    if findings[0].holds and unapplied:
        return reconciling("IngressPending", f"the ingress node {unapplied} has not converged")
    return findings


def describe_service(
    service: NodeService,
    plan: Plan | None,
    reports: Mapping[str, Report | None],
    reachable: Set[str],
    unapplied: str | None,
    now: datetime,
    unrecorded: Problem | None = None,
) -> NodeServiceStatus:
    """A node that is reachable with no report is reconnecting, and its last report stands.

    `unapplied` is an ingress node that does not serve the service yet. `unrecorded` says why the
    plan lacks the present spec.
    """
    name, previous = service.metadata.name, service.status
    last = {i.id: i for i in previous.instances or () if i.node in reachable}
    instances, choice = [], None
    if plan and name in plan.schedules:
        record = plan.schedules[name].record
        if not (service.invalid or service.spec.external):
            seen = (
                strategy.observed(p, reports.get(p.node), k) for k, p in record.instances.items()
            )
            choice = strategy.choose(service.spec, seen)
        for key, placed in sorted(record.instances.items(), key=lambda i: (i[1].node, i[0])):
            instances.append(_instance(key, record, reports.get(placed.node), last.get(key)))
    host_problem, certificates = _host_errors(service, reports, reachable)
    if unrecorded:
        findings = unrecorded.findings()
        instances = [instance.but(updated=False) for instance in instances]
    else:
        findings = _readiness(service, plan, instances, unapplied, host_problem)
    findings += certificates
    if plan and not service.invalid:
        findings += references.as_findings(plan.unknown_nodes(service.spec))
    status = NodeServiceStatus(
        replicas=len(instances),
        ready_replicas=sum(instance.ready for instance in instances),
        instances=tuple(instances),
        strategy=choice,
        user_id=user_id(service_user(name)),
    )
    return stamp(status, service, findings, now)


def unplanned(service: NodeService, stall: Problem, now: datetime) -> NodeServiceStatus:
    """The status while its cluster has no plan. The instances keep running, unobserved."""
    return stamp(NodeServiceStatus(), service, behind(stall), now)
