"""A Node's phase and conditions."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from nodemesh.api.keys import KEY_ROTATION_PENDING
from nodemesh.api.node import Enrollment, Node, NodePhase, NodeStatus, PendingLeave
from nodemesh.api.quorum import FORCE_LEAVE_ANNOTATION
from nodemesh.errors import one_line, some
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import Membership, NodeRecord
from nodemesh.planning.core.views import Requirement
from nodemesh.planning.network.sites import STANDING_IN
from nodemesh.planning.status.conditions import (
    REACHABLE,
    Finding,
    Problem,
    behind,
    kept,
    ready,
    reconciling,
    stalled,
    stamp,
    unready,
)
from nodemesh.protocol import exits, steps
from nodemesh.protocol.mesh import Member
from nodemesh.protocol.reach import is_public
from nodemesh.protocol.report import ESTABLISHED, Report


@dataclass(frozen=True)
class NodeFacts:
    """All that is known of one node."""

    node: Node
    record: NodeRecord
    plan: Plan | None  # That of the cluster which the Node names, if it exists.
    progress: NodeStatus  # The outcome of its attempts so far.
    reachable: bool
    drift: tuple[str, ...] = ()
    report: Report | None = None
    awaits_quorum: bool = False
    stall: Problem | None = None  # Why its cluster has no plan for it.
    refusal: Problem | None = None  # Why its record or its finalizer cannot be written.
    # The host lacks the revision that it once applied, or is to apply it again.
    unsettled: bool = False
    upgrade: Finding | None = None  # How its agent stands with the operator's release.

    def has_applied(self, revision: int) -> bool:
        return self.progress.applied_revision == revision and not self.unsettled


def _standing(facts: NodeFacts) -> tuple[NodePhase | None, list[Finding]]:
    node, plan = facts.node, facts.plan
    if facts.refusal:
        phase = NodePhase.LEAVING if facts.record.leave else NodePhase.ERROR
        return phase, facts.refusal.findings()
    if (leave := facts.record.leave) and facts.awaits_quorum:
        message = (
            f"it leaves once it is out of the quorum of {leave.cluster}; to force it, list it "
            f"in that NodeCluster's annotation {FORCE_LEAVE_ANNOTATION}"
        )
        return NodePhase.LEAVING, reconciling("QuorumMember", message)
    if leave:
        message = facts.progress.error or f"the host has yet to leave {leave.cluster}"
        return NodePhase.LEAVING, reconciling("LeaveOwed", message)
    if node.invalid:
        return NodePhase.ERROR, stalled("InvalidSpec", node.invalid)
    if node.spec.cluster is None:
        return NodePhase.UNASSIGNED, ready("Unassigned", "the Node names no cluster")
    if facts.stall:
        return NodePhase.PENDING, behind(facts.stall)
    if plan is None:
        message = f"there is no NodeCluster {node.spec.cluster} in this namespace"
        return NodePhase.UNASSIGNED, reconciling("ClusterNotFound", message)
    if problem := plan.node_problems.get(node.metadata.name):
        return NodePhase.ERROR, problem.findings()
    if node.spec.external:
        return None, ready("External", "it has its address; with no agent, nothing is observed")
    return _member_standing(facts, plan)


def _member_standing(facts: NodeFacts, plan: Plan) -> tuple[NodePhase, list[Finding]]:
    progress, revision = facts.progress, plan.desired.position.revision
    waiting = unready if plan.suspended else reconciling
    if progress.failed_attempt:
        return NodePhase.ERROR, waiting("ApplyFailed", progress.error or "")
    if facts.drift:
        return NodePhase.PENDING, waiting("Drifted", one_line("; ".join(facts.drift)))
    converged = facts.has_applied(revision) and facts.node.metadata.name not in plan.withheld
    phase = NodePhase.CONVERGED if converged else NodePhase.PENDING
    if not facts.reachable:
        contact = _contact(facts)
        waiting = unready if facts.node.spec.maintenance else waiting
        return phase, (unready if converged else waiting)(contact.reason, contact.message)
    if converged:
        return phase, ready("Converged", f"applied revision {revision}")
    if plan.suspended:
        return phase, unready("Suspended", "the cluster is suspended")
    return phase, reconciling("Applying", f"applying revision {revision}")


def _contact(facts: NodeFacts) -> Finding:
    if facts.reachable:
        return Finding(REACHABLE, True, "Connected", "the agent is connected")
    if facts.record.identity is None:
        remedy = f"nodemesh token create --node {facts.node.metadata.name}"
        return Finding(REACHABLE, False, "NotEnrolled", f"no host has enrolled; see `{remedy}`")
    return Finding(REACHABLE, False, "Unreachable", "the agent is not connected")


def _of_exit(kind: str, members: Mapping[str, Member], via: str, report: Report) -> Finding:
    if cause := exits.why_unusable(members, via):
        return Finding(kind, False, "NoExit", f"{cause}, so the internet is out of reach")
    if report.liveness is None or report.liveness.state == "inactive":
        return Finding(kind, None, "NoGossip", f"it is not known whether the exit {via} answers")
    if via in report.liveness.missing:
        return Finding(kind, False, "ExitSilent", f"the exit {via} does not answer")
    return Finding(kind, True, "ExitAnswers", f"the exit {via} answers")


def _of_standby(kind: str, node: Node, report: Report) -> Finding:
    primary = node.spec.standby_for
    if report.standing_in is None:
        return Finding(kind, None, "NotWatching", f"it has not begun to watch {primary}")
    if report.standing_in:
        return Finding(kind, True, STANDING_IN, f"it carries the LANs, as {primary} is silent")
    return Finding(kind, True, "StandingBy", f"it leaves the LANs to {primary}")


def _live(facts: NodeFacts, needed: Requirement) -> Finding | None:
    """The condition of a step that depends on peers, so that no apply waits for it."""
    kind, report = needed.condition, facts.report
    if needed.step not in (steps.BGP, steps.QUORUM, steps.STANDBY, steps.EXIT):
        return None
    if report is None:  # The agent is reconnecting, so the last condition is kept.
        return kept(last) if (last := facts.node.status.condition(kind)) else None
    if needed.step == steps.EXIT:
        members = facts.plan.desired.members if facts.plan else {}
        via = (me := members.get(facts.node.metadata.name)) and me.exit_via
        return _of_exit(kind, members, via, report) if via else None
    if needed.step == steps.STANDBY:
        return _of_standby(kind, facts.node, report)
    if needed.step == steps.QUORUM:
        if report.quorum and report.quorum.view:
            return Finding(kind, True, "SeesLeader", "its etcd runs and sees a leader")
        message = one_line(report.quorum.message if report.quorum else "")
        return Finding(kind, False, "NoLeader", message or "its etcd sees no leader")
    down = [
        f"{peer}: {state}"
        for peer, state in sorted(report.sessions.items())
        if state != ESTABLISHED
    ]
    if down or not report.sessions:
        return Finding(
            kind, False, "SessionDown", one_line("; ".join(down)) or "it has no BGP session"
        )
    return Finding(kind, True, ESTABLISHED, f"sessions with {some(sorted(report.sessions))}")


def _subsystem(facts: NodeFacts, needed: Requirement, revision: int) -> Finding:
    kind, attempt = needed.condition, facts.progress.failed_attempt
    if not facts.reachable:
        return Finding(kind, None, "Unreachable", "the agent is not connected")
    if attempt and attempt.step == needed.step:
        return Finding(kind, False, "ApplyFailed", facts.progress.error or "")
    if attempt and (error := (attempt.other_errors or {}).get(needed.step)):
        return Finding(kind, False, "ApplyFailed", error)
    if drift := [line for line in facts.drift if line.startswith(f"{needed.step}:")]:
        return Finding(kind, False, "Drifted", one_line("; ".join(drift)))
    if attempt:
        verified = attempt.revision == revision and needed.step in attempt.verified_steps
    else:
        verified = facts.has_applied(revision)
    if not verified:
        return Finding(kind, None, "NotApplied", f"this step has not run for revision {revision}")
    matches = Finding(kind, True, "Verified", "the host's live state matches")
    return _live(facts, needed) or matches


def _public_key(member: Membership, facts: NodeFacts) -> str | None:
    """A new key is recorded before a revision has it, and Ready speaks of the revision."""
    planned = facts.plan.desired.members.get(facts.node.metadata.name) if facts.plan else None
    return (planned and planned.public_key) or member.public_key


def _endpoint(member: Membership, plan: Plan) -> str | None:
    known = [*member.addresses, *([member.seen_from] if member.seen_from else [])]
    host = member.endpoint.host if member.endpoint else max(known, key=is_public, default=None)
    port = (member.endpoint and member.endpoint.port) or plan.spec.network.port
    return host and (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def describe_node(facts: NodeFacts, now: datetime) -> NodeStatus:
    phase, findings = _standing(facts)
    error = findings[0].message if phase is NodePhase.ERROR else facts.progress.error
    hosted = facts.node.spec.external is None
    findings += filter(None, [_contact(facts), facts.upgrade]) if hosted else []
    member, leave = facts.record.membership, facts.record.leave
    if facts.plan and member and hosted:
        desired = facts.plan.desired
        for needed in desired.views.of(facts.node.metadata.name).requirements.values():
            findings.append(_subsystem(facts, needed, desired.position.revision))
        if waits := facts.plan.rotations_waiting.get(facts.node.metadata.name):
            findings.append(Finding(KEY_ROTATION_PENDING, True, "RotationWaiting", waits))
        if not facts.stall and (spared := facts.plan.maintenance.get(facts.node.metadata.name)):
            findings.append(spared)
    pending_leave = None
    if leave:
        pending_leave = PendingLeave(
            cluster=leave.cluster,
            interface=leave.interface,
            address=str(leave.address),
            workload_cidr=str(leave.workload_cidr),
        )
    identity, token_id, place = facts.record.identity, facts.record.token_id, member or leave
    status = facts.progress.but(
        phase=phase,
        error=error,
        address=str(member.address) if member else None,
        workload_cidr=str(member.workload_cidr) if member else None,
        joined_revision=(place.joined or None) if place else None,
        public_key=_public_key(member, facts) if member else None,
        endpoint=_endpoint(member, facts.plan) if member and facts.plan else None,
        pending_leave=pending_leave,
        enrollment=Enrollment(identity=identity, token_id=token_id) if identity else None,
    )
    return stamp(status, facts.node, findings, now)
