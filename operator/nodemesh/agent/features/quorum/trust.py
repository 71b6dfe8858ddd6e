"""The authorities that etcd trusts. It reads them only at its start, when they are recorded."""

from nodemesh.agent.features.certificates import authorities_in, folder_of
from nodemesh.agent.features.quorum.etcd import Etcd
from nodemesh.agent.linux import daemons
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.protocol import quorum


def _in_files(etcd: Etcd) -> list[list[str]]:
    """Their fingerprints, for the peers' port and for the clients'."""
    names = (quorum.PEER_CERTIFICATE, quorum.SERVER_CERTIFICATE)
    return [list(authorities_in(folder_of(etcd.state, name))) for name in names]


def digest(etcd: Etcd, flags: list[str]) -> str:
    """What is recorded of an etcd that starts now with these flags."""
    return " ".join([daemons.digest_of(flags), *(one for side in _in_files(etcd) for one in side)])


def loaded(daemon: Daemon) -> tuple[str, ...]:
    """Empty if it does not run, or if the first release started it."""
    return tuple((daemon.digest or "").split()[1:])


def refuses_own_certificates(etcd: Etcd, daemon: Daemon) -> bool:
    """An authority was replaced with no overlap, as when an older backup is restored."""
    trusted = set(loaded(daemon))
    return bool(trusted) and any(side and trusted.isdisjoint(side) for side in _in_files(etcd))
