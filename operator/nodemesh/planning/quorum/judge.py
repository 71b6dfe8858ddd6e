"""Judging a quorum: its next step, its status and its condition."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from datetime import datetime

from nodemesh.api.quorum import Quorum, QuorumStatus
from nodemesh.errors import one_line, some
from nodemesh.planning.core.records import QuorumRecord
from nodemesh.planning.quorum import record as quorum_record
from nodemesh.planning.quorum.record import Hosts, is_candidate
from nodemesh.planning.quorum.steps import RaftMember, Step, Wait, next_step
from nodemesh.planning.quorum.upgrade import next_upgrade
from nodemesh.planning.status.conditions import Finding
from nodemesh.protocol.quorum import Change, Engine, MemberState, Peer, RaftView

QUORUM_READY = "QuorumReady"


@dataclass(frozen=True)
class Watch:
    """What was timed so far. An operator's restart starts these clocks again."""

    # By member ID: the last progress seen of a learner or dead voter, and since when.
    unchanged: dict[str, tuple[str | None, datetime]] = field(default_factory=dict)
    # By node: when a learner that failed may try again.
    resting: dict[str, datetime] = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    status: QuorumStatus
    findings: list[Finding]
    watch: Watch = field(default_factory=Watch)
    view: RaftView | None = None
    step: Step | None = None
    change: Change | None = None
    healthy: frozenset[str] = frozenset()  # Voters, by node.
    recheck: datetime | None = None


def _finding(holds: bool | None, reason: str, message: str) -> Finding:
    return Finding(QUORUM_READY, holds, reason, one_line(message))


def _advice(spec: Quorum, record: QuorumRecord, voters: int) -> list[Finding]:
    if record.formed and spec.initial_peers != record.founders:
        message = (
            f"the quorum was founded by {', '.join(record.founders)}, so the edit of initialPeers "
            "changes nothing; its members are the Nodes with the role control-plane"
        )
        return [Finding("QuorumWarning", True, "FoundersIgnored", message)]
    if voters and voters % 2 == 0:
        message = f"{voters} voters survive no more failures than {voters - 1}; use an odd number"
        return [Finding("QuorumWarning", True, "EvenVoters", message)]
    return []


def _state(hosts: Hosts, name: str) -> MemberState | None:
    host = hosts.get(name)
    return host.report.quorum if host and host.report else None


def _engines(hosts: Hosts, names: Iterable[str]) -> dict[str, Engine]:
    states = {name: _state(hosts, name) for name in names}
    return {name: state.engine for name, state in states.items() if state and state.engine}


def _troubles(hosts: Hosts, names: Set[str]) -> str:
    states = ((name, _state(hosts, name)) for name in sorted(names))
    return "".join(
        f"; {name}: {state.message}" for name, state in states if state and state.message
    )


class _Judge:
    def __init__(
        self, spec: Quorum, record: QuorumRecord, hosts: Hosts, watch: Watch, now: datetime
    ) -> None:
        self._spec, self._record, self._hosts, self._now, self._before = (
            spec,
            record,
            hosts,
            now,
            watch,
        )
        self._names = {seat.id: name for name, seat in record.seats.items()}
        self.watch = Watch({}, {name: end for name, end in watch.resting.items() if end > now})
        self.deadlines = list(self.watch.resting.values())

    def member(self, peer: Peer, busy: Set[str]) -> RaftMember:
        name = self._names.get(peer.id, peer.id)
        host, state = self._hosts.get(name), _state(self._hosts, name)
        wiped = peer.started and not peer.healthy and state is not None and state.data is None
        upgrading = bool(state and state.engine and state.engine.upgrading)
        excused = name in busy or (host is not None and host.member.traits.maintenance)
        patience = self._spec.learner_timeout if peer.learner else self._spec.replace_after
        overdue = False
        if patience and (peer.learner or not (peer.healthy or excused)):
            progress = state.progress if state and peer.learner else None
            last, since = self._before.unchanged.get(peer.id, (progress, self._now))
            since = since if progress in (last, None) else self._now
            self.watch.unchanged[peer.id] = (progress or last, since)
            overdue = since + patience <= self._now
            self.deadlines += [] if overdue else [since + patience]
            if overdue and peer.learner:
                self.watch.resting[name] = self._now + patience
        return RaftMember(
            id=peer.id,
            name=name,
            learner=peer.learner,
            # A host that is being updated may go down at any moment.
            healthy=peer.healthy and name not in busy and not upgrading,
            wanted=host is not None and is_candidate(host) and not wiped,
            caught_up=peer.caught_up,
            overdue=overdue,
            founder=name in self._record.founders,
        )

    def spares(self, leader: str, busy: Set[str]) -> list[str]:
        founders, report = self._record.founders, self._hosts[leader].report
        # A dead host's connection to the gateway lingers for longer than gossip believes in it.
        busy = {*busy, *(report.liveness.missing if report and report.liveness else ())}
        ready = (
            name
            for name, host in self._hosts.items()
            if is_candidate(host) and not host.member.traits.maintenance
            if host.report and host.report.liveness
            if not (name in self._record.seats or name in self.watch.resting or name in busy)
        )
        return sorted(ready, key=lambda name: (name not in founders, name))


def _standing(
    decision: Step | Wait | None, members: list[RaftMember], hosts: Hosts, resting: Set[str]
) -> Finding:
    ailing = {member.name for member in members if member.learner or not member.healthy}
    if isinstance(decision, Step):
        return _finding(False, "Changing", f"the next step is to {decision.verb} {decision.name}")
    if decision:
        return _finding(False, decision.reason, decision.message + _troubles(hosts, ailing))
    if down := sorted(
        n for n in ailing if n not in hosts or not hosts[n].member.traits.maintenance
    ):
        return _finding(False, "VoterDown", f"down: {some(down)}{_troubles(hosts, ailing)}")
    failed = f"; could not join, and will try again: {some(sorted(resting))}" if resting else ""
    return _finding(
        True,
        "Healthy",
        f"{len(members) - len(ailing)} of {len(members)} voters are healthy{failed}",
    )


def _upgrade(
    voters: list[RaftMember], leader: str, engines: dict[str, Engine]
) -> tuple[Step | Wait | None, list[Finding]]:
    """An upgrade that cannot begin is a warning: the quorum itself is as healthy as before."""
    for name, engine in engines.items():
        if engine.upgrading:
            return Wait("Upgrading", f"{name} is restarting with etcd {engine.installed}"), []
    decision = next_upgrade(voters, leader, engines)
    if isinstance(decision, Wait):
        return None, [Finding("QuorumWarning", True, decision.reason, one_line(decision.message))]
    return decision, []


def _change(step: Step | None, hosts: Hosts) -> Change | None:
    """What the leader must do. An upgrade is the member's own to carry out."""
    if step is None or step.verb == "upgrade":
        return None
    address = hosts[step.name].member.address if step.verb == "add" else None
    return Change(step.verb, step.id, address)


def judge(
    spec: Quorum,
    record: QuorumRecord,
    hosts: Hosts,
    mesh_id: str,
    busy: Set[str],
    watch: Watch,
    now: datetime,
) -> Verdict:
    """`busy` are the hosts that a deployment has in flight."""
    if not record.formed:
        message = f"waiting for {spec.initial_peers[0]} and most of the founders to connect"
        if record.seats:
            message = f"{min(record.seats)} is founding it{_troubles(hosts, record.seats.keys())}"
        return Verdict(
            QuorumStatus(membership_version=record.version), [_finding(False, "Forming", message)]
        )

    listed = {name: seat for name, seat in record.seats.items() if not seat.presumed}
    voters = tuple(sorted(name for name, seat in listed.items() if not seat.learner))
    learners = tuple(sorted(listed.keys() - set(voters)))
    engines = _engines(hosts, sorted(listed))
    status = QuorumStatus(
        voters=voters,
        learners=learners,
        membership_version=record.version,
        versions={name: e.running for name, e in engines.items() if e.running} or None,
    )
    advice = _advice(spec, record, 0)
    best = quorum_record.best_view(record, hosts, mesh_id)
    if best is None:
        heard = any(_state(hosts, name) for name in record.seats)
        message = f"no connected member sees a leader{_troubles(hosts, record.seats.keys())}"
        return Verdict(
            status, [_finding(False if heard else None, "NoLeader", message), *advice], watch
        )
    view = best[1]
    leader = next((name for name, seat in record.seats.items() if seat.id == view.leader), None)
    status = status.but(leader=leader, term=view.term)
    if not view.leading:
        message = f"the agent of the leader, {leader}, has not reported the voters' health"
        return Verdict(status, [_finding(None, "LeaderUnheard", message), *advice], watch)

    judged = _Judge(spec, record, hosts, watch, now)
    members = [judged.member(peer, busy) for peer in view.peers]
    decision = next_step(members, view.leader, judged.spares(best[0], busy), spec.max_voters)
    advice = _advice(spec, record, 0 if decision else len(voters))
    if decision is None:
        decision, waiting = _upgrade(members, view.leader, engines)
        advice = waiting or advice
    step = decision if isinstance(decision, Step) else None
    standing = _standing(decision, members, hosts, judged.watch.resting.keys())
    return Verdict(
        status=status,
        findings=[standing, *advice],
        watch=judged.watch,
        view=view,
        step=step,
        change=_change(step, hosts),
        healthy=frozenset(m.name for m in members if m.healthy and not m.learner),
        recheck=min(judged.deadlines, default=None),
    )
