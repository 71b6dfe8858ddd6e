"""What the ingress nodes serve for each service."""

from collections.abc import Collection, Sequence

from nodemesh.api.ingress import TlsMode
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import WORKLOAD_AUTHORITY
from nodemesh.planning.core.views import Views
from nodemesh.planning.services import exposed, limits
from nodemesh.planning.services.certificates import certify
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import services as wire
from nodemesh.protocol.mesh import Subject


class Sites:
    """Add the services from the oldest on, since a name belongs to the first that claims it."""

    def __init__(self, sources: Sources, views: Views, ingress_nodes: Sequence[str]) -> None:
        self._cluster, self._secrets, self._views = sources.spec, sources.secrets, views
        self.ingress_nodes = ingress_nodes
        self._problems = views.service_problems
        self._claims: dict[str, str] = {}

    def add(self, name: str, spec: NodeServiceSpec, nodes: Collection[str]) -> Sequence[str]:
        """Return the ingress nodes that serve it. `nodes` are those of its instances."""
        if (site := self._site(name, spec)) is None:
            return []
        self._views.add(f"services/{name}/site", site, [*nodes, *self.ingress_nodes])
        return self.ingress_nodes

    def _claim_hosts(self, name: str, asked: Collection[str]) -> tuple[str, ...]:
        """Return those that are valid, and that no older service has."""
        hosts = []
        for host in sorted(set(asked)):
            if error := limits.host_error(host):
                self._problems.setdefault(name, Problem("InvalidHostName", error))
            elif (owner := self._claims.setdefault(host, name)) != name:
                message = f"the host name {host} belongs to the older {owner}"
                self._problems.setdefault(name, Problem("HostNameTaken", message))
            else:
                hosts.append(host)
        return tuple(hosts)

    def _site(self, name: str, spec: NodeServiceSpec) -> wire.Site | None:
        if spec.ingress is None:
            return None
        tls, hosts = spec.ingress.tls, self._claim_hosts(name, spec.ingress.hosts)
        if error := limits.certificate_error(spec):
            self._problems.setdefault(name, Problem("InvalidHostName", error))
            return None
        if not self.ingress_nodes:
            message = "no member serves ingress; set `ingress: true` on a Node, pool or class"
            self._problems.setdefault(name, Problem("NoIngressNode", message, lasting=False))
        if not hosts:
            return None
        if tls.secret_name:
            pair = exposed.key_pair(self._secrets, tls.secret_name)
            if isinstance(pair, Problem):
                self._problems.setdefault(name, pair)
                return None
            self._views.add(f"private/siteKeys/{name}", pair, self.ingress_nodes)
        if tls.mode is TlsMode.INTERNAL:
            subject = Subject(WORKLOAD_AUTHORITY, name, hosts=hosts)
            certify(self._views, wire.site_certificate(name), subject, self.ingress_nodes)
        if tls.mode is TlsMode.ACME:
            acme = self._cluster.acme
            for field, error in limits.acme_errors(acme):
                message = f"the NodeCluster's {field} {error}"
                self._problems.setdefault(name, Problem("InvalidAcme", message, lasting=False))
            settings = wire.Acme(acme.server, acme.email, limits.usable_bundle(acme))
            self._views.add("acme", settings, self.ingress_nodes)
        return wire.Site(hosts, tls.mode.value)
