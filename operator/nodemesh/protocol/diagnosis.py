"""The arguments and results of the requests that `doctor` and `graph` make."""

from ipaddress import IPv4Address
from typing import Literal

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Count, Name, Port, Text, Word


class Verdict(Value):
    node: str
    check: Word
    result: Literal["ok", "note", "fail"]
    message: Text
    remedy: Text | None = None


class Connection(Value):
    """A connection to trace, from the request's target to a node or a service."""

    to: str
    port: Port
    protocol: Literal["tcp", "udp"]


class DoctorQuery(Value):
    connection: Connection | None = None


class Dial(Value):
    address: IPv4Address
    port: Port
    protocol: Literal["tcp", "udp"]


class Links(Value):
    """One node's links, grouped by how each peer answered a probe through the tunnel just now."""

    direct: Count = 0
    relayed: dict[Name, Name] = {}  # Maps each peer to its relay.
    down: tuple[Name, ...] = ()


class GraphNode(Value):
    name: str
    address: str
    links: Links | None = None
    unlisted: int = 0  # How many relayed and down links did not fit into the answer.
    error: str | None = None  # Why it has no links to show.
