"""The NodeService resource."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import AGE, GROUP, Column, Model, Resource, Status, condition_column
from nodemesh.api.firewall import Protocol
from nodemesh.api.rules import IMMUTABLE, KeyedBy, Rule
from nodemesh.api.selector import Selector
from nodemesh.api.values import Command, Duration, HostName, Name, ObjectName, Port, Text

EXPOSE_LABEL = f"{GROUP}/expose"
RESTART_ANNOTATION = f"{GROUP}/restart-requested-at"


class SecretKey(Model):
    """One key of a Secret in this namespace. The Secret needs the label `nodemesh.io/expose`."""

    name: HostName
    """The Secret."""
    key: Annotated[str, Field(pattern="^[-._a-zA-Z0-9]+$", max_length=253)]
    """The key in its data."""


class ValueSource(Model):
    """Where the value comes from."""

    secret_key_ref: SecretKey


class Variable(Model):
    """An environment variable."""

    checks = (
        Rule(
            "!(has(self.value) && has(self.valueFrom))",
            lambda variable: variable.value is None or variable.value_from is None,
            "give either value or valueFrom",
        ),
    )

    name: Annotated[str, Field(pattern="^[a-zA-Z_][a-zA-Z0-9_]*$", max_length=128)]
    """Its name."""
    value: Text | None = None
    """Its value, taken literally."""
    value_from: ValueSource | None = None


class ServicePort(Model):
    """A port that each instance listens on."""

    name: Annotated[Name, Field(max_length=15)]
    """Names the port, also in SRV records."""
    port: Port
    """Its number."""
    protocol: Protocol = Protocol.TCP
    """The transport protocol."""


class HealthCheck(Model):
    """How a host judges an instance. With no TCP port, an instance is healthy while it runs."""

    http_path: Annotated[str, Field(pattern="^/[!-~]*$", max_length=1024)] | None = None
    """A path that must answer GET with 2xx or 3xx. By default a TCP connect is enough."""
    port: Name | None = None
    """The name of the port to check. The default is the first TCP port."""
    interval: Duration = timedelta(seconds=3)
    """The time between checks."""
    timeout: Duration = timedelta(seconds=2)
    """How long one check may take."""
    failure_threshold: Annotated[int, Field(ge=1, le=100, strict=True)] = 2
    """How many checks in a row must fail before a healthy instance counts as unhealthy."""


class TlsMode(StrEnum):
    NONE = "None"
    INTERNAL = "Internal"
    ACME = "ACME"
    SECRET = "Secret"


class Tls(Model):
    """Where the certificate for the host names comes from."""

    checks = (
        Rule(
            "(self.mode == 'Secret') == has(self.secretName)",
            lambda tls: (tls.mode is TlsMode.SECRET) == (tls.secret_name is not None),
            "secretName and the mode Secret go together",
        ),
    )

    mode: TlsMode = TlsMode.NONE
    """`None` serves plain HTTP. `Internal` uses the cluster's authority."""
    secret_name: HostName | None = None
    """A TLS Secret in this namespace, with the label `nodemesh.io/expose`."""


class Ingress(Model):
    """Serves the service on every ingress node."""

    hosts: Annotated[tuple[HostName, ...], Field(min_length=1, max_length=64)]
    """The host names, in lower case. One that is claimed twice stays with the older service."""
    port: Name | None = None
    """The name of the port that speaks HTTP. The default is the first TCP port."""
    tls: Tls = Tls()


class Strategy(StrEnum):
    RECREATE = "Recreate"
    ROLLING_UPDATE = "RollingUpdate"


def _names_a_port(section: str, field: str, used: str) -> Rule:
    """`used` is the key whose presence makes the section need a TCP port."""

    def holds(spec: "NodeServiceSpec") -> bool:
        part = getattr(spec, field)
        unused = part is None or not {used, "port"} & part.document().keys()
        return unused or spec.tcp_port(part.port) is not None

    return Rule(
        f"!has(self.{section}) || !(has(self.{section}.{used}) || has(self.{section}.port))"
        " || (has(self.ports) && self.ports.exists(p, p.protocol == 'TCP'"
        f" && (!has(self.{section}.port) || p.name == self.{section}.port)))",
        holds,
        f"{section} needs a TCP port in ports, with the name that it gives",
    )


class NodeServiceSpec(Model):
    """The desired service."""

    checks = (
        Rule(
            "has(self.command) != has(self.external)",
            lambda spec: (spec.command is None) != (spec.external is None),
            "give either command or external",
        ),
        Rule(
            "!has(self.external) || !(has(self.placement) || has(self.env) && size(self.env) > 0)",
            lambda spec: spec.external is None or not (spec.placement or spec.env),
            "an external service takes no placement or env",
        ),
        Rule(
            "!has(self.external) || has(self.ports) && self.ports.exists(p, p.protocol == 'TCP')",
            lambda spec: spec.external is None or spec.tcp_port(None) is not None,
            "an external service needs a TCP port in ports, by which to check it",
        ),
        Rule(
            "!(has(self.external) && has(self.strategy))",
            lambda spec: spec.external is None or spec.strategy is None,
            "an external service takes no strategy, since nodemesh never starts or stops it",
        ),
        _names_a_port("healthCheck", "health_check", "httpPath"),
        _names_a_port("ingress", "ingress", "hosts"),
    )

    cluster: Annotated[ObjectName, IMMUTABLE]
    """The NodeCluster in this namespace. Immutable."""
    replicas: Annotated[int, Field(ge=0, le=1000, strict=True)] = 1
    """How many instances to run, each on its own node. An external service ignores it."""
    placement: Selector | None = None
    """Where instances may run. By default, on every member that allows services."""
    command: Command | None = None
    """The program, which must be on the hosts, and its arguments. No shell reads them."""
    external: Selector | None = None
    """Instead of `command`: the nodes on which it already runs. It is only named and checked."""
    env: Annotated[tuple[Variable, ...], Field(max_length=128), KeyedBy("name")] = ()
    """The program's environment."""
    ports: Annotated[tuple[ServicePort, ...], Field(max_length=16), KeyedBy("name")] = ()
    """What it listens on."""
    health_check: HealthCheck = HealthCheck()
    ingress: Ingress | None = None
    strategy: Strategy | None = None
    """`Recreate` stops an instance before its successor starts, and `RollingUpdate` after that is
    ready. By default, an instance that writes to its host's files, other than logs, stops first."""
    reschedule_after: Duration = timedelta(minutes=5)
    """How long a node may be unreachable before its instance is placed elsewhere."""
    drain_time: Duration = timedelta(seconds=8)
    """How long a replaced instance keeps running after it has left DNS and ingress.

    It also holds when the instance's host shuts down, where it is kept between 5s and 40s.
    """

    def tcp_port(self, name: str | None) -> int | None:
        named = (p for p in self.ports if p.protocol is Protocol.TCP and name in (None, p.name))
        return next((p.port for p in named), None)

    @property
    def http_port(self) -> int | None:
        return self.tcp_port(self.ingress.port if self.ingress else None)


class InstanceStatus(Model):
    """One instance."""

    id: str
    """Names it in logs and in DNS."""
    node: str
    """Where it runs."""
    address: str
    """Its address."""
    ready: bool
    """Whether its host is connected and reports it healthy."""
    updated: bool
    """Whether it runs the present spec."""
    restarts: int = 0
    """How often it was restarted since its agent started."""
    message: str | None = None
    """Why it is not ready."""


class StrategyStatus(Model):
    """How the instances would be replaced now."""

    type: Strategy
    """The strategy that is used."""
    reason: str
    """`Specified`, `SpecifiedDespiteData`, `HoldsData`, `NoDataSeen` or `AgentTooOld`."""
    message: str
    """The same, as a sentence."""


class NodeServiceStatus(Status):
    """What the operator observed."""

    replicas: int | None = None
    """How many instances there are."""
    ready_replicas: int | None = None
    """How many of them are ready."""
    instances: tuple[InstanceStatus, ...] | None = None
    """The instances, by node."""
    strategy: StrategyStatus | None = None
    user_id: int | None = Field(default=None, alias="userID")
    """The user and group that instances run as, on every host."""


class NodeService(Resource):
    """A program that runs on a cluster's nodes, with a name, a health check and ingress."""

    plural = "nodeservices"
    scalable = True
    dotted_names = False
    columns = (
        Column("Cluster", ".spec.cluster"),
        Column("Instances", ".status.replicas", "integer"),
        Column("Healthy", ".status.readyReplicas", "integer"),
        condition_column("Ready", "Ready"),
        AGE,
        condition_column("Status", "Ready", "message"),
    )

    spec: NodeServiceSpec
    status: NodeServiceStatus = NodeServiceStatus()
