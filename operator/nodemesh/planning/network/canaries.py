"""Trying new network and firewall settings on a few nodes before the rest get them."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.selector import Role
from nodemesh.errors import one_line, some
from nodemesh.planning.core.records import Trial
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.report import Liveness

_LOOK_EVERY = timedelta(seconds=1)


@dataclass(frozen=True)
class Staging:
    spec: NodeClusterSpec  # For everyone but the canaries.
    trial: Trial | None = None
    problem: Problem | None = None
    recheck: datetime | None = None


def _digest(spec: NodeClusterSpec) -> str:
    return codec.digest([spec.network.port, spec.network.mtu, spec.firewall.document()], 16)


def _begin(digest: str, revision: int, hosts: Hosts, count: int) -> Trial:
    """The canaries are the healthy nodes on which the fewest others depend."""

    def weight(name: str) -> tuple[int, str]:
        traits = hosts[name].member.traits
        return traits.relay + traits.ingress + (traits.role == Role.CONTROL_PLANE), name

    fit = (
        name
        for name, host in hosts.items()
        if host.report and not host.member.traits.maintenance
        if host.status and host.status.applied_revision and not host.status.error
    )
    canaries = sorted(sorted(fit, key=weight)[:count])
    excused = {peer for name in canaries if (seen := hosts[name].liveness) for peer in seen.missing}
    return Trial(digest, tuple(canaries), revision, tuple(sorted(excused)))


def _missed(liveness: Liveness, trial: Trial, hosts: Hosts) -> list[str]:
    return [peer for peer in liveness.missing if peer in hosts and peer not in trial.excused]


def _is_lost(name: str, hosts: Hosts) -> bool:
    """Being off the gateway is not enough, since the gateway may be the one that is away."""
    missed = [name in host.liveness.missing for host in hosts.values() if host.liveness]
    return hosts[name].offline_since is not None and bool(missed) and all(missed)


def _failure(name: str, trial: Trial, hosts: Hosts, *, over: bool) -> str | None:
    status, liveness = hosts[name].status, hosts[name].liveness
    if status and status.failed_attempt and (status.failed_attempt.revision or 0) >= trial.revision:
        return status.error
    if not over:
        return None
    if liveness is None:
        return "it lost contact with the gateway and its peers" if _is_lost(name, hosts) else None
    lost = [peer for peer in _missed(liveness, trial, hosts) if hosts[peer].report]
    return f"it cannot see {some(lost)}" if lost else None


def _has_passed(name: str, trial: Trial, hosts: Hosts) -> bool:
    """A peer that it misses must be known to be offline, and not merely be reconnecting."""
    seen = hosts[name].liveness
    return seen is not None and all(hosts[p].offline_since for p in _missed(seen, trial, hosts))


def _can_go_on(trial: Trial, hosts: Hosts) -> bool:
    """Others are chosen if a canary has left, or went offline before its soak began."""
    return bool(trial.canaries) and all(
        name in hosts and (trial.since or not hosts[name].offline_since) for name in trial.canaries
    )


def stage(
    new: NodeClusterSpec,
    proved: NodeClusterSpec,
    trial: Trial | None,
    revision: int,
    hosts: Hosts,
    now: datetime,
) -> Staging:
    """`revision` is the last one. All but the settings on trial takes effect at once."""
    digest = _digest(new)
    if new.rollout is None or digest == _digest(proved) or len(hosts) <= new.rollout.canaries:
        return Staging(new)
    network = new.network.but(port=proved.network.port, mtu=proved.network.mtu)
    held = new.but(network=network, firewall=proved.firewall)
    if trial is None or trial.digest != digest or not (trial.failure or _can_go_on(trial, hosts)):
        trial = _begin(digest, revision + 1, hosts, new.rollout.canaries)
    elif not trial.failure:
        over = trial.since is not None and trial.since + new.rollout.soak <= now
        failures = ((name, _failure(name, trial, hosts, over=over)) for name in trial.canaries)
        statuses = (hosts[name].status for name in trial.canaries)
        if failure := next((f"{name}: {cause}" for name, cause in failures if cause), None):
            trial = replace(trial, canaries=(), failure=one_line(failure, 600))
        elif over and all(_has_passed(name, trial, hosts) for name in trial.canaries):
            return Staging(new)
        elif trial.since is None and all(
            status and (status.applied_revision or 0) >= trial.revision for status in statuses
        ):
            trial = replace(trial, since=now)
    if trial.failure:
        remedy = "change the spec, or try again with `nodemesh reconcile`"
        message = f"the change was rolled back on the canary {trial.failure}; {remedy}"
        return Staging(held, trial, Problem("CanaryFailed", message))
    return Staging(held, trial, recheck=now + _LOOK_EVERY)
