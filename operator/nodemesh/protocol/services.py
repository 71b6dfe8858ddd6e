"""Services in a mesh's document: the part that every node gets, and the part for their hosts."""

import hashlib
from ipaddress import IPv4Address
from typing import Literal

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import InstanceId, LongName, Name, Port, Variable

MTLS_PORT = 15443
# A node's Serf tags have room for the health of this many instances.
MAX_INSTANCES_PER_NODE = 80
# The grace period between SIGTERM and SIGKILL.
STOP_SECONDS = 10
PROXY_USER = "proxy"
INGRESS_CERTIFICATE = "ingress"

_FIRST_USER_ID = 1_900_000_000


def user_id(user: str) -> int:
    """A UID that is the same on every host, and far above those of accounts and containers."""
    return _FIRST_USER_ID + int.from_bytes(hashlib.sha256(user.encode()).digest()[:8]) % 10**8


def service_user(service: str) -> str:
    """The user that a service's instances run as. Their certificate has the same name."""
    return f"service-{service}"


def site_certificate(service: str) -> str:
    return f"site-{service}"


class NamedPort(Value):
    name: Name
    protocol: Literal["tcp", "udp"]
    port: Port


class Instance(Value):
    node: Name
    address: IPv4Address
    ports: tuple[NamedPort, ...] = ()
    http_port: Port | None = None  # Where ingress and the mTLS proxy send requests.
    retiring: bool = False  # It still runs, but gets no new callers.


class Site(Value):
    hosts: tuple[LongName, ...]
    tls: Literal["None", "Internal", "ACME", "Secret"]


class Policy(Value):
    callers: tuple[Name, ...]
    strict: bool


class Service(Value):
    instances: dict[InstanceId, Instance] = {}
    external: bool = False
    site: Site | None = None
    policy: Policy | None = None

    @property
    def http_ports(self) -> list[int]:
        """There is more than one only while a rollout changes the port."""
        return sorted({i.http_port for i in self.instances.values() if i.http_port})


class Acme(Value):
    server: str
    email: str | None = None
    authority: str | None = None


class Check(Value):
    interval: float
    timeout: float
    failures: int
    port: Port | None = None  # Without one, an instance is healthy while it runs.
    path: str | None = None


class Program(Value):
    command: tuple[str, ...]
    environment: dict[Variable, str] = {}


class Workload(Value):
    """What an instance's own host needs to run and check it."""

    service: Name
    check: Check
    program: Program | None = None  # Absent if it is external, or a Secret is missing.
    # An agent may ignore this, since the operator also follows the strategy in what it sends.
    strategy: Literal["Recreate", "RollingUpdate"] | None = None
    drain_time: float = 8  # In seconds. It applies when the host shuts down.


class KeyPair(Value):
    certificate: str
    key: str
