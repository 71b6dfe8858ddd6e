"""The quorum in a mesh's document, what its members report, and the changes that they make."""

from ipaddress import IPv4Address
from typing import Annotated, Literal

from msgspec import Meta

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Count, Name, Text, Word

CLIENT_PORT = 2379
PEER_PORT = 2380
ETCD_USER = "etcd"
PEER_CERTIFICATE = "quorum-peer"
SERVER_CERTIFICATE = "quorum-server"
ROOT_CERTIFICATE = "quorum-root"
CLIENT_CERTIFICATE = "quorum-client"
# The certificates' common names, which are etcd's user names: the agent's, and all other clients'.
ROOT, CLIENT = "root", "client"
SNAPSHOT_CHUNK = 160 * 1024
MAX_SNAPSHOT = 4 * 1024**3

MemberId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,16}\Z")]
Transfer = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
EtcdVersion = Annotated[str, Meta(pattern=r"\A[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}\Z")]


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def release_series(version: str) -> tuple[int, ...]:
    """The major and minor numbers. Releases of one series can open each other's data."""
    return version_numbers(version)[:2]


class Lineage(Value):
    """Identifies the etcd cluster that data belongs to. Each new bootstrap raises the epoch."""

    mesh_id: Word
    epoch: Count


class Quorum(Value):
    lineage: Lineage
    retention: int  # In seconds.
    peers: tuple[Name, ...] = ()  # Members, and those that may become one.
    members: tuple[Name, ...] = ()
    clients: dict[Name, bool] = {}


class MemberConfig(Value):
    """A node's etcd membership. With no data, etcd starts only if `founds` or `joins` is set."""

    id: MemberId | None = None  # Unknown at first for the member that bootstraps.
    learner: bool = False
    founds: bool = False  # This member bootstraps a new etcd cluster.
    snapshot: Transfer | None = None  # The snapshot to bootstrap from.
    joins: dict[str, IPv4Address] = {}  # The initial cluster, until this member first starts.


class Data(Value):
    """Describes what a member's data folder holds."""

    lineage: Lineage
    id: MemberId | None = None
    secured: bool = False  # Authorization is on. Until then, a bootstrap's data does not count.
    etcd: EtcdVersion | None = None  # The newest version known to have been run on the data.


class Peer(Value):
    id: MemberId
    address: IPv4Address | None
    learner: bool = False
    started: bool = False
    # Only the leader reports these two.
    healthy: bool = False
    caught_up: bool = False


class RaftView(Value):
    term: Annotated[int, Meta(ge=0, le=2**62)]
    leader: MemberId
    peers: Annotated[tuple[Peer, ...], Meta(max_length=32)]
    leading: bool = False  # The reporter is the leader, and has proved that `peers` is current.


class EtcdStatus(Value):
    """A member's etcd versions. An agent that reports them also accepts UpgradeEtcd."""

    running: EtcdVersion | None = None
    installed: EtcdVersion | None = None  # The version of the host's preferred etcd program.
    upgrading: bool = False  # It was stopped by UpgradeEtcd, and has not seen a leader since.
    obstacle: Text = ""  # Why it cannot move to the installed version now.
    flags_changed: bool = False  # It would now start with other flags or authorities.
    ignores_revoked: bool = False  # It lacks the flags that refuse revoked certificates.
    # The fingerprints of those that it was started with.
    authorities: Annotated[tuple[Word, ...], Meta(max_length=8)] = ()


class MemberState(Value):
    data: Data | None = None
    view: RaftView | None = None
    progress: Word | None = None  # Changes while a learner is catching up.
    message: Text = ""
    engine: EtcdStatus | None = None


class Change(Value):
    verb: Literal["add", "promote", "remove", "transfer"]
    id: MemberId | None = None
    address: IPv4Address | None = None


class Chunk(Value):
    """One piece of a snapshot that is being downloaded or uploaded."""

    transfer: Transfer
    offset: Annotated[int, Meta(ge=0, le=MAX_SNAPSHOT)] = 0
    data: bytes = b""
    node: Name | None = None
    last: bool = False
    force: bool = False
