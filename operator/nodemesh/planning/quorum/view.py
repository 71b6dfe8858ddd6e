"""The quorum's part of what hosts are told."""

from collections.abc import Mapping

from msgspec.structs import replace

from nodemesh.api.quorum import Quorum
from nodemesh.api.selector import Role
from nodemesh.planning.core.records import (
    CLIENT_AUTHORITY,
    PEER_AUTHORITY,
    Membership,
    QuorumRecord,
)
from nodemesh.planning.core.selectors import select
from nodemesh.protocol import quorum as wire
from nodemesh.protocol.documents import ETCDCTL_FILE
from nodemesh.protocol.mesh import Private, Subject
from nodemesh.protocol.names import Names

_CERTIFICATES = "/var/lib/nodemesh/certificates"


def shared_part(
    spec: Quorum, record: QuorumRecord, mesh_id: str, peers: Mapping[str, Membership]
) -> wire.Quorum:
    traits = {name: member.traits for name, member in peers.items()}
    members = sorted(record.seats.keys() & peers.keys())
    candidates = {name for name, found in traits.items() if found.role == Role.CONTROL_PLANE}
    # Nobody writes to a quorum that could still be founded anew.
    clients = [*members, *(select(spec.clients, traits) if spec.clients else ())]
    return wire.Quorum(
        lineage=wire.Lineage(mesh_id, record.epoch),
        retention=int(spec.retention.total_seconds()),
        peers=tuple(sorted({*members, *candidates})),
        members=tuple(members),
        clients=dict.fromkeys(clients if record.formed else (), True),
    )


def _seat(record: QuorumRecord, name: str) -> wire.Seat:
    seated = record.seats[name]
    if not record.formed:
        return wire.Seat(founds=True, snapshot=record.snapshot)
    everyone = {} if seated.started else {n: seat.address for n, seat in record.seats.items()}
    return wire.Seat(seated.id, seated.learner, joins=everyone)


def add_private_parts(
    private: dict[str, Private],
    shared: wire.Quorum,
    record: QuorumRecord,
    peers: Mapping[str, Membership],
    names: Names,
    state: str,
) -> None:
    endpoints = ",".join(
        f"https://{peers[name].address}:{wire.CLIENT_PORT}"
        for name in shared.members
        if not record.seats[name].learner
    )
    folder = f"{_CERTIFICATES}/{wire.CLIENT_CERTIFICATE}"
    settings = {
        "ENDPOINTS": endpoints,
        "CACERT": f"{folder}/ca.crt",
        "CERT": f"{folder}/tls.crt",
        "KEY": f"{folder}/tls.key",
    }
    environment = "".join(f"export ETCDCTL_{name}={value}\n" for name, value in settings.items())
    for name in shared.clients:
        private[name].certificates[wire.CLIENT_CERTIFICATE] = Subject(CLIENT_AUTHORITY, wire.CLIENT)
        private[name].files[ETCDCTL_FILE] = environment
    for name in shared.members:
        hosts = (str(peers[name].address), names.node(name))
        # A peer's certificate names only its address: etcd would look any DNS name up.
        private[name].certificates.update(
            {
                wire.PEER_CERTIFICATE: Subject(PEER_AUTHORITY, "peer", wire.ETCD_USER, hosts[:1]),
                wire.SERVER_CERTIFICATE: Subject(CLIENT_AUTHORITY, "server", wire.ETCD_USER, hosts),
                wire.ROOT_CERTIFICATE: Subject(CLIENT_AUTHORITY, wire.ROOT),
            }
        )
        private[name] = replace(private[name], seat=_seat(record, name), state=state)
    for name in record.dismissed.keys() & peers.keys():
        private[name] = replace(private[name], dismissed=record.dismissed[name])
