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
# The common names by which etcd knows the agent, and everyone else.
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
    """Which quorum some data belongs to. The epoch rises when it is founded anew."""

    mesh_id: Word
    epoch: Count


class Quorum(Value):
    lineage: Lineage
    retention: int  # In seconds.
    peers: tuple[Name, ...] = ()  # Members, and those that may become one.
    members: tuple[Name, ...] = ()
    clients: dict[Name, bool] = {}


class Seat(Value):
    """A node's place in the quorum. With no data, it starts only if it founds or joins."""

    id: MemberId | None = None  # A founder's is not known at first.
    learner: bool = False
    founds: bool = False
    snapshot: Transfer | None = None  # What it founds the quorum from.
    joins: dict[str, IPv4Address] = {}  # Every member, until this one has first started.


class Data(Value):
    """A member's data folder."""

    lineage: Lineage
    id: MemberId | None = None
    secured: bool = False  # Authorization is on. A founder's data counts only then.
    etcd: EtcdVersion | None = None  # The newest that is known to have been let at the data.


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
    leading: bool = False  # The reporter leads, and has proved that this list is current.


class Engine(Value):
    """A member's etcd. An agent that reports this also takes the command UpgradeEtcd."""

    running: EtcdVersion | None = None
    installed: EtcdVersion | None = None  # That of the program which the host prefers.
    upgrading: bool = False  # It was stopped by UpgradeEtcd, and has not seen a leader since.
    obstacle: Text = ""  # Why it cannot move to the installed version now.
    flags_changed: bool = False  # It runs with other flags than it would start with now.


class MemberState(Value):
    data: Data | None = None
    view: RaftView | None = None
    progress: Word | None = None  # Changes while a learner is catching up.
    message: Text = ""
    engine: Engine | None = None


class Change(Value):
    verb: Literal["add", "promote", "remove", "transfer"]
    id: MemberId | None = None
    address: IPv4Address | None = None


class Chunk(Value):
    """A piece of a snapshot, on its way out or in."""

    transfer: Transfer
    offset: Annotated[int, Meta(ge=0, le=MAX_SNAPSHOT)] = 0
    data: bytes = b""
    node: Name | None = None
    last: bool = False
    force: bool = False
