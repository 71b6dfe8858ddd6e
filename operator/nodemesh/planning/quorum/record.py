"""Keeping a quorum's record current: founding it exactly once, and then following etcd."""

from collections.abc import Mapping

from msgspec.structs import replace

from nodemesh.api.quorum import Quorum
from nodemesh.api.selector import Role
from nodemesh.planning.core.records import QuorumRecord, RecordedMember
from nodemesh.planning.quorum.steps import majority
from nodemesh.planning.services.scheduling import Hosts, HostView
from nodemesh.protocol.quorum import Data, Lineage, MemberState, RaftView


def is_candidate(host: HostView) -> bool:
    return host.member.traits.role == Role.CONTROL_PLANE


def _trusted(record: QuorumRecord, hosts: Hosts) -> Hosts:
    """Members and control-plane nodes. What other hosts report of the quorum is ignored."""
    return {n: host for n, host in hosts.items() if n in record.members or is_candidate(host)}


def states_of(hosts: Hosts) -> dict[str, MemberState]:
    return {n: h.report.quorum for n, h in hosts.items() if h.report and h.report.quorum}


def _data_of(hosts: Hosts, mesh_id: str) -> dict[str, Data]:
    """What connected hosts have on disk of this mesh's quorum, in any epoch."""
    found = {name: state.data for name, state in states_of(hosts).items() if state.data}
    return {name: data for name, data in found.items() if data.lineage.mesh_id == mesh_id}


def best_view(record: QuorumRecord, hosts: Hosts, mesh_id: str) -> tuple[str, RaftView] | None:
    """The report with the highest term that names a leader; the leader's own if there is one."""
    views = [
        (name, state.view)
        for name, state in states_of(_trusted(record, hosts)).items()
        if state.data and state.data.lineage == Lineage(mesh_id, record.epoch)
        if state.view and state.view.term >= record.term
    ]
    return max(views, key=lambda entry: (entry[1].term, entry[1].leading, entry[0]), default=None)


def _choose_founder(record: QuorumRecord, spec: Quorum, hosts: Hosts) -> QuorumRecord:
    """Make the first founder the only member. The others join it as learners."""
    if record.snapshot:
        return record
    first = spec.initial_peers[0]
    present = [
        n for n in spec.initial_peers if n in hosts and hosts[n].report and is_candidate(hosts[n])
    ]
    record = replace(record, founders=spec.initial_peers)
    # Hearing from most founders first would show any earlier quorum that the record forgot.
    if first not in present or len(present) < majority(len(spec.initial_peers)):
        return record
    members = {first: RecordedMember(hosts[first].member.address)}
    return replace(record, epoch=record.epoch + (members != record.members), members=members)


def _follow_leader(
    record: QuorumRecord, view: RaftView, hosts: Hosts, data: dict[str, Data]
) -> QuorumRecord:
    names = {host.member.address: name for name, host in hosts.items()}
    members = {
        names.get(peer.address, peer.id): RecordedMember(
            peer.address, peer.id, peer.learner, peer.started
        )
        for peer in view.peers
        if peer.address
    }

    def membership(entries: Mapping[str, RecordedMember]) -> set[tuple[str | None, bool]]:
        return {(member.id, member.learner) for member in entries.values() if not member.presumed}

    ids = {peer.id for peer in view.peers}
    return replace(
        record,
        members=members,
        term=view.term,
        version=record.version + (membership(members) != membership(record.members)),
        dismissed={
            name: found.id for name, found in data.items() if found.id and found.id not in ids
        },
    )


def advance(record: QuorumRecord, spec: Quorum, hosts: Hosts, mesh_id: str) -> QuorumRecord:
    data, trusted = _data_of(hosts, mesh_id), _trusted(record, hosts)
    epochs = (found.lineage.epoch for n, found in data.items() if n in trusted and found.secured)
    newest = max(epochs, default=-1)
    if newest > record.epoch or (newest == record.epoch and not record.formed):
        founders = record.founders or spec.initial_peers
        record = QuorumRecord(newest, founders, formed=True, version=record.version)
    if not record.formed:
        return _choose_founder(record, spec, hosts)

    data = {name: d for name, d in data.items() if d.lineage.epoch == record.epoch}
    if (best := best_view(record, hosts, mesh_id)) and best[1].leading:
        # Any host can be told to set a former member's data aside.
        return _follow_leader(record, best[1], hosts, data)
    # With no leader to ask, whoever has data may run: Raft itself keeps out a removed member.
    unlisted = {
        name: RecordedMember(hosts[name].member.address, found.id, started=True, presumed=True)
        for name, found in data.items()
        if name in trusted and name not in record.members
        if found.id not in (None, record.dismissed.get(name))
    }
    return replace(record, members=record.members | unlisted)
