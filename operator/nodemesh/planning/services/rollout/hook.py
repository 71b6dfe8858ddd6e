"""Runs a service's `beforeRollout` once for each new version.

A run is recorded before its host hears of it, and the host never repeats a run that it has begun.
One that has begun is left to end even if the spec changes, since it may be a migration.
"""

from ipaddress import IPv4Address

from msgspec.structs import replace

from nodemesh.api.service import BeforeRollout, BeforeRolloutStatus
from nodemesh.errors import one_line
from nodemesh.planning.core.records import UNKNOWN_VERSION, HookRecord, ServiceRecord
from nodemesh.planning.services.capacity import Claim
from nodemesh.planning.services.rollout.state import Rollout
from nodemesh.protocol import codec
from nodemesh.protocol.jobs import JobState, Run
from nodemesh.protocol.report import Report

_OUTPUT_CHARACTERS = 500


def state_of(hook: HookRecord, report: Report | None) -> JobState:
    return report.runs.get(hook.id, JobState()) if report else JobState()


def _run_id(service: str, record: ServiceRecord, asked: BeforeRollout) -> str:
    return codec.digest([service, record.since[:1], record.version, asked.document()], 10)


def as_status(hook: HookRecord) -> BeforeRolloutStatus:
    phase = "Running" if hook.running else "Succeeded" if hook.succeeded else "Failed"
    return BeforeRolloutStatus(
        id=hook.id, node=hook.node, address=str(hook.address), phase=phase, message=hook.failure
    )


def from_status(
    service: str, record: ServiceRecord, asked: BeforeRollout, shown: BeforeRolloutStatus
) -> ServiceRecord:
    """Add the run to a rebuilt record, if its ID proves that it is the present spec's."""
    if shown.id != _run_id(service, record, asked):
        return record
    address, succeeded = IPv4Address(shown.address), shown.phase == "Succeeded"
    hook = HookRecord(
        shown.id, shown.node, address, record.version, asked.document(), succeeded, shown.message
    )
    return replace(record, hook=hook, cleared=(record.version,) if succeeded else ())


def _failure(node: str, run: Run) -> str:
    cause = one_line(run.message, 300)
    if run.exit_status and str(run.exit_status) not in cause:
        cause = ", ".join(filter(None, [f"it exited with status {run.exit_status}", cause]))
    output = one_line(run.output[-_OUTPUT_CHARACTERS:], _OUTPUT_CHARACTERS)
    return f"failed on {node}: {cause}" + (f'; its output ends with "{output}"' if output else "")


def _is_due(rollout: Rollout, hook: HookRecord) -> bool:
    """Whether this is the run that the present spec asks for."""
    record, asked = rollout.record, rollout.spec.before_rollout
    same = asked is not None and (hook.version, hook.spec) == (record.version, asked.document())
    return same and not record.deleting


def _is_lost(rollout: Rollout, hook: HookRecord) -> bool:
    """One that may be writing to a kept volume is waited for, however long that takes."""
    return rollout.lost(hook.node) and not rollout.holds_volumes(hook.node, hook.version)


def _followed(rollout: Rollout, hook: HookRecord) -> HookRecord | None:
    """The running hook with what its host reports, or None once it is given up."""
    host = rollout.hosts.get(hook.node)
    if host is None or hook.address not in host.member.workload_cidr:
        return replace(hook, failure=f"did not end before {hook.node} left the cluster")
    if hook.identity not in (None, host.identity):
        return replace(hook, failure=f"has no known result, since {hook.node} was enrolled again")
    state = state_of(hook, host.report)
    run = next((run for run in state.runs if run.id == hook.version), None)
    if run and run.phase == "Succeeded":
        return replace(hook, succeeded=True)
    if run and run.phase == "Failed" and not hook.cancelled:
        return replace(hook, failure=_failure(hook.node, run))
    if hook.cancelled and state.closed:
        return None
    if rollout.record.deleting:
        return None if host.offline_since else replace(hook, cancelled=True)
    if _is_due(rollout, hook) and rollout.spec.replicas:
        return hook
    if _is_lost(rollout, hook) and not _is_due(rollout, hook):
        return None
    return replace(hook, cancelled=True) if state.obstacle and run is None else hook


def _fallback(rollout: Rollout) -> str | None:
    """The earlier version that runs, or that ran until it was stopped for the hook."""
    started = {key: p.version for key, p in rollout.active().items() if not p.waiting}
    known = [key for key, version in started.items() if version != UNKNOWN_VERSION]
    best = max(known, key=lambda key: bool(rollout.ready(key)), default=None)
    return started[best] if best else rollout.record.fallback


def follow(rollout: Rollout) -> None:
    """Take in the result of the run. After a failure, new instances get the earlier version."""
    record, hook = rollout.record, rollout.record.hook
    if hook and hook.running:
        hook = _followed(rollout, hook)
    if hook and hook.failure and not _is_due(rollout, hook):
        hook = None
    cleared = {*record.cleared, *(p.version for p in rollout.instances.values() if not p.waiting)}
    if hook and hook.succeeded and record.running_hook:
        cleared.add(hook.version)
    rollout.record = replace(record, hook=hook, cleared=tuple(sorted(cleared)))
    fallback = _fallback(rollout) if rollout.awaits_hook or (hook and hook.running) else None
    rollout.record = replace(rollout.record, fallback=fallback)
    if hook and rollout.awaits_hook and _is_due(rollout, hook):
        rollout.hook_failure = hook.failure
        if hook.running and _is_lost(rollout, hook):
            rollout.hook_failure = f"has no known result, since {hook.node} is not connected"
        if rollout.hook_failure and fallback:
            rollout.start_with(fallback)


def may_run(rollout: Rollout) -> bool:
    return rollout.awaits_hook and not (rollout.hook_failure or rollout.record.running_hook)


def writer(rollout: Rollout) -> str | None:
    """The node on which a hook is running with kept volumes."""
    hook = rollout.record.running_hook
    return hook.node if hook and rollout.specs[hook.version].kept_volumes else None


def choose_node(rollout: Rollout, targets: list[str]) -> list[str]:
    """Return the one target on whose kept volumes it is to run, or none for now.

    A volume with data is preferred to a new one, even if that means waiting for its node.
    """
    holders = [node for node in targets if rollout.holds_volumes(node, rollout.version)]
    waiting = {placed.node for placed in rollout.instances.values() if placed.waiting}
    usable = [n for n in holders or targets if rollout.connected(n) and not rollout.obstacle(n)]
    return sorted(usable, key=lambda node: node not in waiting)[:1]


def run_on(rollout: Rollout, nodes: list[str]) -> None:
    """Run it on the first of these, in the room that a waiting instance has reserved there."""
    asked, record = rollout.spec.before_rollout, rollout.record
    staying = (node for node in nodes if not rollout.hosts[node].out_of_service)
    node = next((node for node in staying if rollout.capacity.has_room(node)), None)
    if node is None or asked is None:
        return
    key = _run_id(rollout.name, record, asked)
    host, address = rollout.hosts[node], next(rollout.capacity.free_addresses(node))
    hook = HookRecord(key, node, address, record.version, asked.document(), identity=host.identity)
    if not state_of(hook, host.report).closed:  # It must forget a cancelled one.
        rollout.capacity.occupy(Claim(node, address))
        rollout.record = replace(record, hook=hook)
        rollout.expect_volumes(node)
