"""Trying new network and firewall settings on a few nodes before the rest get them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import NodeStatus
from nodemesh.api.selector import Role
from nodemesh.errors import one_line, some
from nodemesh.planning.core.records import Trial
from nodemesh.planning.services.scheduling import HostView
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
    settings = [spec.network.port, spec.network.mtu, spec.firewall.document()]
    return hashlib.sha256(codec.encode(settings)).hexdigest()[:16]


def _choose(
    hosts: Mapping[str, HostView], statuses: Mapping[str, NodeStatus], count: int
) -> tuple[str, ...]:
    """Healthy nodes on which the fewest others depend."""

    def weight(name: str) -> tuple[int, str]:
        traits = hosts[name].member.traits
        return traits.relay + traits.ingress + (traits.role == Role.CONTROL_PLANE), name

    fit = (
        name
        for name, host in hosts.items()
        if host.report and not host.member.traits.maintenance
        if name in statuses and statuses[name].applied_revision and not statuses[name].error
    )
    return tuple(sorted(sorted(fit, key=weight)[:count]))


def _missed(liveness: Liveness, trial: Trial, hosts: Mapping[str, HostView]) -> list[str]:
    return [peer for peer in liveness.missing if peer in hosts and peer not in trial.excused]


def _is_lost(name: str, hosts: Mapping[str, HostView]) -> bool:
    """Being off the gateway is not enough, since the gateway may be the one that is away."""
    reports = (host.report.liveness for host in hosts.values() if host.report)
    missed = [name in liveness.missing for liveness in reports if liveness]
    return hosts[name].offline_since is not None and bool(missed) and all(missed)


def _failure(
    name: str, trial: Trial, hosts: Mapping[str, HostView], status: NodeStatus, *, over: bool
) -> str | None:
    if status.failed_attempt and (status.failed_attempt.revision or 0) >= trial.revision:
        return status.error
    report = hosts[name].report
    if not over:
        return None
    if report is None or report.liveness is None:
        return "it lost contact with the gateway and its peers" if _is_lost(name, hosts) else None
    lost = [peer for peer in _missed(report.liveness, trial, hosts) if hosts[peer].report]
    return f"it cannot see {some(lost)}" if lost else None


def _has_passed(name: str, trial: Trial, hosts: Mapping[str, HostView]) -> bool:
    """A peer that it misses must be known to be offline, and not merely be reconnecting."""
    liveness = report.liveness if (report := hosts[name].report) else None
    return liveness is not None and all(
        hosts[p].offline_since for p in _missed(liveness, trial, hosts)
    )


def _can_go_on(trial: Trial, hosts: Mapping[str, HostView]) -> bool:
    """Others are chosen if a canary has left, or went offline before its soak began."""
    return bool(trial.canaries) and all(
        name in hosts and (trial.since or not hosts[name].offline_since) for name in trial.canaries
    )


def stage(
    new: NodeClusterSpec,
    proved: NodeClusterSpec,
    trial: Trial | None,
    revision: int,
    hosts: Mapping[str, HostView],
    statuses: Mapping[str, NodeStatus],
    now: datetime,
) -> Staging:
    """`revision` is the last one. All but the settings on trial takes effect at once."""
    digest = _digest(new)
    if new.rollout is None or digest == _digest(proved) or len(hosts) <= new.rollout.canaries:
        return Staging(new)
    network = new.network.but(port=proved.network.port, mtu=proved.network.mtu)
    held = new.but(network=network, firewall=proved.firewall)
    if trial is None or trial.digest != digest or not (trial.failure or _can_go_on(trial, hosts)):
        canaries = _choose(hosts, statuses, new.rollout.canaries)
        reported = (report.liveness for name in canaries if (report := hosts[name].report))
        excused = tuple(
            sorted({peer for liveness in reported if liveness for peer in liveness.missing})
        )
        trial = Trial(digest, canaries, revision + 1, excused)
    elif not trial.failure:
        over = trial.since is not None and trial.since + new.rollout.soak <= now
        found = {name: statuses.get(name, NodeStatus()) for name in trial.canaries}
        failures = {
            name: _failure(name, trial, hosts, status, over=over) for name, status in found.items()
        }
        if failed := next((name for name, failure in failures.items() if failure), None):
            trial = replace(
                trial, canaries=(), failure=one_line(f"{failed}: {failures[failed]}", 600)
            )
        elif over and all(_has_passed(name, trial, hosts) for name in trial.canaries):
            return Staging(new)
        elif trial.since is None and all(
            (s.applied_revision or 0) >= trial.revision for s in found.values()
        ):
            trial = replace(trial, since=now)
    if trial.failure:
        remedy = "change the spec, or try again with `nodemesh reconcile`"
        message = f"the change was rolled back on the canary {trial.failure}; {remedy}"
        return Staging(held, trial, Problem("CanaryFailed", message))
    return Staging(held, trial, recheck=now + _LOOK_EVERY)
