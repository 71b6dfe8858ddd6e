"""What a taken host still waits for: its jobs, its drain, and afterwards its recovery."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.planning.disruption.fleet import Fleet
from nodemesh.planning.disruption.record import INGRESS, QUORUM, Disruption, Stage
from nodemesh.planning.jobs import history
from nodemesh.protocol import steps

# Gossip and the caches of DNS and ingress need the first to learn that an instance is back.
_SHORTEST_PROOF, _LONGEST_PROOF = timedelta(seconds=5), timedelta(minutes=1)


def running_job(fleet: Fleet, node: str) -> str | None:
    running = (n for n, job in fleet.jobs_on(node).items() if history.is_running(job, fleet.hosts))
    return min(running, default=None)


def unfinished_jobs(fleet: Fleet, node: str) -> str | None:
    if job := running_job(fleet, node):
        return f"the job {job} is running there"
    told = node in fleet.planned_stages and not fleet.hosts[node].lacks(fleet.revision, steps.JOBS)
    return "its jobs are being paused" if fleet.jobs_on(node) and not told else None


def undrained(fleet: Fleet, node: str) -> str | None:
    """An instance stays on record until it has left DNS and ingress, and has stopped."""
    for name, record in sorted(fleet.service_records.items()):
        if node in record.occupied_nodes:
            service = fleet.services.get(name)
            if service and node in service.replicas:
                return f"{name} stays there until it is ready on other nodes"
            return f"{name} is stopping there"
    # An earlier plan could still place something there.
    seen = fleet.planned_stages.get(node) is Stage.DRAINING
    return unfinished_jobs(fleet, node) if seen else "its drain is being planned"


def _is_due_on(fleet: Fleet, node: str, duty: str, disruption: Disruption) -> bool:
    """Whether the duty is still the host's. A drained one may be about to come back."""
    if duty == QUORUM:
        return node in fleet.quorum.voters
    if duty == INGRESS:
        return node in fleet.ingress_nodes
    if duty not in fleet.services:
        return False
    if disruption.drain and fleet.planned_stages.get(node) is not Stage.RECOVERING:
        return True
    schedule = fleet.schedules.get(duty)
    return node in fleet.services[duty].replicas or bool(schedule and node in schedule.targets)


def _is_back(fleet: Fleet, node: str, duty: str) -> bool:
    if node in fleet.updating or not fleet.is_healthy(node, duty):
        return False
    if duty == QUORUM:  # The leader's word may be older than the reboot.
        report = fleet.hosts[node].report
        return bool(report and report.quorum and report.quorum.view)
    return not any(fleet.misses(ingress, node) for ingress in fleet.ingress_nodes)


def _proof_time(fleet: Fleet, duty: str) -> timedelta:
    """An instance that the change has broken is reported as ready until enough checks fail."""
    if duty not in fleet.services:
        return _SHORTEST_PROOF
    check = fleet.services[duty].spec.health_check
    failing = (check.interval + check.timeout) * check.failure_threshold
    return min(max(_SHORTEST_PROOF, failing), _LONGEST_PROOF)


def recovered(fleet: Fleet, node: str, disruption: Disruption, now: datetime) -> Disruption | None:
    """Take off what has been healthy again for long enough. None means that nothing is left."""
    if fleet.in_maintenance(node) and fleet.hosts[node].report is None:
        return None  # This is how a user gives up on a host that does not return.
    awaited: dict[str, datetime | None] = {}
    for duty, since in disruption.awaited.items():
        if not _is_due_on(fleet, node, duty, disruption):
            continue
        if not _is_back(fleet, node, duty):
            awaited[duty] = None
        elif now < (since or now) + _proof_time(fleet, duty):
            awaited[duty] = since or now
    return replace(disruption, awaited=awaited) if awaited else None


def unrecovered(fleet: Fleet, node: str, disruption: Disruption) -> str:
    if fleet.hosts[node].report is None:
        return f"{node} has not come back; if it never will, put it in maintenance"
    duty = min(disruption.awaited, key=lambda name: (disruption.awaited[name] is not None, name))
    what = {QUORUM: "etcd", INGRESS: "the ingress"}.get(duty, duty)
    if disruption.awaited[duty]:
        return f"{what} has yet to stay healthy on {node} for a few seconds"
    return f"{what} is not healthy again on {node}"
