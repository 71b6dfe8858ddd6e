"""A node's attempts: when one is due, whether its answer is good, and the wait after a bad one."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from nodemesh.api.cluster import Retry
from nodemesh.api.node import FailedAttempt, NodeStatus
from nodemesh.errors import one_line
from nodemesh.planning.core.desired import Desired
from nodemesh.protocol import steps
from nodemesh.protocol.messages import Applied


@dataclass(frozen=True)
class Requirement:
    """A step of convergence, and what the agent must have observed after it."""

    step: str
    condition: str
    facts: dict[str, int]
    version: int = 1


@dataclass(frozen=True)
class Failure:
    error: str
    step: str | None = None
    verified_steps: tuple[str, ...] = ()


def requirements(desired: Desired, node: str) -> list[Requirement]:
    """The steps that this node has a use for, in the order in which they run."""
    mesh, private = desired.mesh, desired.private(node)
    me, entries = mesh.members.get(node), desired.entries
    tunnel = {
        "port": (me and me.port) or mesh.network.port,
        "peers": entries[None] - 1 + entries[node],
    }
    services = [mesh.services[workload.service] for workload in private.workloads.values()]
    table = [
        (True, steps.FIREWALL, "FirewallReady", {}),
        (True, steps.WIREGUARD, "WireGuardReady", tunnel),
        (True, steps.DISCOVERY, "DiscoveryReady", {}),
        (True, steps.DNS, "DNSReady", {}),
        (True, steps.FILES, "FilesReady", {}),
        (private.certificates, steps.CERTIFICATES, "CertificatesReady", {}),
        (private.seat, steps.QUORUM, "QuorumMemberReady", {}),
        (mesh.bgp and node in mesh.bgp.speakers, steps.BGP, "BGPReady", {}),
        (services, steps.INSTANCES, "InstancesReady", {"instances": len(services)}),
        (any(service.policy for service in services), steps.MTLS, "MTLSReady", {}),
        (me and me.ingress, steps.INGRESS, "IngressReady", {}),
    ]
    return [Requirement(step, kind, facts) for used, step, kind, facts in table if used]


def missing_capability(desired: Desired, node: str, capabilities: dict[str, int]) -> Failure | None:
    for needed in requirements(desired, node):
        if capabilities.get(needed.step, 0) < needed.version:
            return Failure(
                f"the agent lacks the capability {needed.step}/{needed.version}; "
                "upgrade nodemesh on the host",
                needed.step,
            )
    return None


def judge(answer: Applied, desired: Desired, node: str) -> Failure | None:
    """Check what the agent observed against what it was asked."""
    if answer.position != desired.position:
        return Failure(
            f"the agent answered for revision {answer.position.revision} "
            f"({answer.position.digest[:8]}), but was sent {desired.position.revision} "
            f"({desired.position.digest[:8]})"
        )
    if answer.error is not None:
        return Failure(answer.error)
    needed = {r.step: r for r in requirements(desired, node)}
    verified: list[str] = []
    for step in answer.steps:
        if step.error is not None:
            return Failure(f"{step.name}: {step.error}", step.name, tuple(verified))
        if requirement := needed.pop(step.name, None):
            for fact, expected in requirement.facts.items():
                if (seen := step.facts.get(fact)) != expected:
                    error = f"{step.name}: the host reports {fact} {seen}, not {expected}"
                    return Failure(error, step.name, tuple(verified))
            verified.append(step.name)
    if unreported := next(iter(needed), None):
        return Failure(f"the agent reported nothing of {unreported}", unreported, tuple(verified))
    return None


def backoff(retry: Retry, attempts: int) -> timedelta:
    doublings = min(attempts - 1, 64)
    seconds = retry.initial.total_seconds() * 2**doublings
    return timedelta(seconds=min(seconds, retry.max.total_seconds()))


def has_failed(status: NodeStatus, revision: int | None) -> bool:
    """Whether the last attempt failed at this revision; None stands for a leave."""
    return status.failed_attempt is not None and status.failed_attempt.revision == revision


def must_wait(status: NodeStatus, revision: int | None, now: datetime) -> bool:
    due = status.next_attempt_time
    return has_failed(status, revision) and due is not None and now < due


def failed(
    status: NodeStatus, revision: int | None, failure: Failure, retry: Retry, now: datetime
) -> NodeStatus:
    attempts = (status.attempts or 0) + 1 if has_failed(status, revision) else 1
    return status.but(
        error=one_line(failure.error) or "the agent gave no reason",
        attempts=attempts,
        next_attempt_time=(now + backoff(retry, attempts)).replace(microsecond=0),
        failed_attempt=FailedAttempt(
            revision=revision, step=failure.step, verified_steps=failure.verified_steps
        ),
    )


def succeeded(status: NodeStatus, revision: int | None) -> NodeStatus:
    return status.but(
        applied_revision=revision,
        error=None,
        attempts=None,
        next_attempt_time=None,
        failed_attempt=None,
    )


def wait_ended(status: NodeStatus, now: datetime) -> NodeStatus:
    if status.next_attempt_time is None or status.next_attempt_time <= now:
        return status
    return status.but(next_attempt_time=now.replace(microsecond=0))


def for_mesh(status: NodeStatus, mesh_id: str | None) -> NodeStatus:
    """Revisions and failures mean nothing outside the mesh that they belong to."""
    return status if status.mesh_id == mesh_id else succeeded(status, None).but(mesh_id=mesh_id)
