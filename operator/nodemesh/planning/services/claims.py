"""Which service gets each host name, path and published port, for the planner and `validate`.

Services claim in turn from the oldest on, and the first to claim a thing keeps it.
"""

from collections.abc import Iterator, Mapping

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.ingress import Ingress, Tls, TlsMode
from nodemesh.api.service import NodeServiceSpec, ServicePort
from nodemesh.api.traffic import MtlsMode
from nodemesh.planning.services import limits
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.mesh import HTTP_PORT, HTTPS_PORT
from nodemesh.protocol.quorum import CLIENT_PORT, PEER_PORT
from nodemesh.protocol.services import Route

_BGP_PORT = 179


class HostClaims:
    def __init__(self) -> None:
        self._owners: dict[Route, str] = {}
        self._tls: dict[str, tuple[str, Tls]] = {}

    def claim(self, name: str, ingress: Ingress, route: Route) -> tuple[str, Problem] | None:
        """Return the service that is in the way, and how."""
        if (owner := self._owners.get(route, name)) != name:
            what = f"the host name {route}" if route.path == "/" else f"the path {route}"
            return owner, Problem("HostNameTaken", f"{what} belongs to the older {owner}")
        # The handshake comes before the path is known, so a name has one setting.
        owner, tls = self._tls.setdefault(route.host, (name, ingress.tls))
        if tls != ingress.tls:
            secret = f" from {tls.secret_name}" if tls.secret_name else ""
            message = (
                f"{owner} serves {route.host} with the TLS mode {tls.mode}{secret}; "
                "services that share a host name need the same ingress.tls"
            )
            return owner, Problem("TlsConflict", message)
        self._owners[route] = name
        return None


def routes_of(ingress: Ingress, host: str) -> list[Route]:
    return [Route(host, path) for path in sorted({p.rstrip("/") or "/" for p in ingress.paths})]


def strict_port(name: str, spec: NodeServiceSpec, cluster: NodeClusterSpec) -> int | None:
    """The TCP port that a Strict mTLS policy closes."""
    policies = cluster.mtls_policies.values()
    strict = any(policy.target == name and policy.mode is MtlsMode.STRICT for policy in policies)
    return spec.http_port if strict else None


def _own_ports(
    specs: Mapping[str, NodeServiceSpec], cluster: NodeClusterSpec
) -> dict[tuple[str, int], str]:
    """The ports that nodemesh needs on this cluster's ingress nodes, each with its use."""
    own = limits.RESERVED_PORTS | {("udp", cluster.network.port): "WireGuard"}
    if cluster.quorum:
        own |= {("tcp", CLIENT_PORT): "the quorum", ("tcp", PEER_PORT): "the quorum"}
    if cluster.bgp:
        own["tcp", _BGP_PORT] = "BGP"
    for name, ingress in ((name, spec.ingress) for name, spec in specs.items() if spec.ingress):
        for port in (HTTP_PORT,) if ingress.tls.mode is TlsMode.NONE else (HTTP_PORT, HTTPS_PORT):
            own.setdefault(("tcp", port), f"the ingress of {name}")
    return own


def published_ports(
    specs: Mapping[str, NodeServiceSpec], cluster: NodeClusterSpec
) -> Iterator[tuple[str, ServicePort, Problem | None]]:
    """Yield each port that a service asks to publish, with the reason if it is refused."""
    own = _own_ports(specs, cluster)
    owners: dict[tuple[str, int], tuple[str, str]] = {}
    for name, spec in specs.items():
        for port, number in ((port, port.publish) for port in spec.ports if port.publish):
            key, problem = (port.protocol.wire, number), None
            refused = f"{port.protocol} port {number} is not published"
            if key in own:
                message = f"{refused}, since nodemesh uses it for {own[key]}; publish another"
                problem = Problem("PortTaken", message)
            elif (port.protocol.wire, port.port) == ("tcp", strict_port(name, spec, cluster)):
                message = (
                    f"{refused}, since a Strict mTLS policy closes port {port.port}; "
                    "use ingress, or make the policy Permissive"
                )
                problem = Problem("PortClosed", message)
            elif (first := owners.setdefault(key, (name, port.name))) != (name, port.name):
                owner = f"its port {first[1]}" if first[0] == name else first[0]
                message = (
                    f"{refused}, since {owner} publishes it too and the older keeps it; "
                    "publish another"
                )
                problem = Problem("PortTaken", message)
            yield name, port, problem
