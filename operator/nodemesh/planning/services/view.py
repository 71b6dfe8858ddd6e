"""A cluster's services: scheduling them all, and their part of the views."""

from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.service import NodeServiceSpec, Strategy, TlsMode
from nodemesh.api.traffic import MtlsMode
from nodemesh.planning.core import references
from nodemesh.planning.core.feature import Feature, Sources
from nodemesh.planning.core.records import (
    UNKNOWN_VERSION,
    WORKLOAD_AUTHORITY,
    InstanceRecord,
    ServiceRecord,
)
from nodemesh.planning.core.views import Views
from nodemesh.planning.services import exposed, limits, scheduling
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.record import pruned
from nodemesh.planning.services.scheduling import Capacity, Hosts, Schedule
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import services as wire
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Subject
from nodemesh.protocol.names import Names


def specs_of(record: ServiceRecord) -> dict[str, NodeServiceSpec]:
    return {key: NodeServiceSpec.model_validate(spec) for key, spec in record.versions.items()}


def _routers(
    name: str,
    spec: NodeServiceSpec,
    cluster: NodeClusterSpec,
    records: Mapping[str, ServiceRecord],
    ingress_nodes: Collection[str],
) -> set[tuple[str, str]]:
    """Each node that passes requests on to the service, with the step that does so."""
    routers = {(node, steps.INGRESS) for node in ingress_nodes if spec.ingress}
    if policy := _policy(name, cluster):
        for service, step in [(name, steps.MTLS), *((c, steps.FIREWALL) for c in policy.callers)]:
            instances = records[service].instances.values() if service in records else ()
            routers |= {(placed.node, step) for placed in instances}
    return routers


def schedule_all(
    records: Mapping[str, ServiceRecord],
    hosts: Hosts,
    secrets: Secrets,
    now: datetime,
    cluster: NodeClusterSpec,
    next_revision: int = 0,
) -> dict[str, Schedule]:
    """A service whose selector names a pool or class that `cluster` lacks stays as it is."""
    capacity = Capacity(hosts, now, next_revision)
    ingress_nodes = [name for name, host in hosts.items() if host.member.traits.ingress]
    for record in records.values():
        for placed in record.instances.values():
            capacity.occupy(placed)
    schedules = {}
    for name, record in sorted(records.items()):
        spec = specs_of(record)[record.version]
        if any(references.to_groups(spec, cluster)):
            schedules[name] = Schedule(record)
            continue
        hosted = {key: p for key, p in record.instances.items() if capacity.has_host_of(p)}
        record = replace(record, instances=hosted)
        if spec.external:
            result = scheduling.schedule_external(name, record, spec.external, capacity)
        else:
            may_start = not isinstance(exposed.program(spec, secrets), Problem)
            routers = _routers(name, spec, cluster, records, ingress_nodes)
            result = scheduling.schedule(name, record, spec, capacity, routers, may_start=may_start)
        schedules[name] = replace(result, record=pruned(result.record))
    return schedules


def _instance(placed: InstanceRecord, spec: NodeServiceSpec) -> wire.Instance:
    ports = tuple(wire.NamedPort(p.name, p.protocol.wire, p.port) for p in spec.ports)
    return wire.Instance(placed.node, placed.address, ports, spec.http_port, placed.retiring)


def _workload(
    name: str, spec: NodeServiceSpec, secrets: Secrets, strategy: Strategy | None
) -> wire.Workload:
    health, program = spec.health_check, exposed.program(spec, secrets)
    check = wire.Check(
        interval=health.interval.total_seconds(),
        timeout=health.timeout.total_seconds(),
        failures=health.failure_threshold,
        port=spec.tcp_port(health.port),
        path=health.http_path,
    )
    runnable = None if isinstance(program, Problem) else program
    drain_time = spec.drain_time.total_seconds()
    return wire.Workload(name, check, runnable, strategy.value if strategy else None, drain_time)


def _policy(name: str, cluster: NodeClusterSpec) -> wire.Policy | None:
    policies = [policy for policy in cluster.mtls_policies.values() if policy.target == name]
    callers = tuple(sorted({caller for policy in policies for caller in policy.callers}))
    strict = any(policy.mode is MtlsMode.STRICT for policy in policies)
    return wire.Policy(callers, strict) if policies else None


def certify(views: Views, name: str, subject: Subject, nodes: Collection[str]) -> None:
    """Have each of these hosts obtain a certificate, for a key that it makes itself."""
    views.add(f"private/certificates/{name}", subject, nodes)
    views.require(steps.CERTIFICATES, "CertificatesReady", nodes)


class _Builder:
    def __init__(self, sources: Sources, views: Views) -> None:
        self._cluster, self._secrets, self._views = sources.spec, sources.secrets, views
        self.ingress_nodes = [name for name, m in sources.hosts.items() if m.traits.ingress]
        self._problems = views.service_problems
        self._names = Names(sources.spec.dns.domain)
        self._claims: dict[str, str] = {}

    def add(self, name: str, record: ServiceRecord, instances: dict[str, InstanceRecord]) -> None:
        views, specs = self._views, specs_of(record)
        spec, policy = specs[record.version], _policy(name, self._cluster)
        if isinstance(problem := exposed.program(spec, self._secrets), Problem):
            self._problems[name] = problem
        if refusal := exposed.refusal(exposed.secrets_named(spec), self._secrets):
            self._problems[name] = refusal
        if broken := references.as_problem(references.to_groups(spec, self._cluster)):
            self._problems.setdefault(name, broken)
        # Every node answers DNS queries for the service.
        listed = {key: _instance(p, specs[p.version]) for key, p in instances.items()}
        views.add(f"services/{name}", wire.Service(listed, spec.external is not None))

        workloads = {v: _workload(name, s, self._secrets, spec.strategy) for v, s in specs.items()}
        if UNKNOWN_VERSION in workloads:  # It keeps running if it runs, and is never started.
            workloads[UNKNOWN_VERSION] = replace(workloads[UNKNOWN_VERSION], program=None)
        for key, placed in instances.items():
            views.add(f"private/duties/{key}", workloads[placed.version], [placed.node])
        nodes, user = {placed.node for placed in instances.values()}, wire.service_user(name)
        hosts, uris = (self._names.service(name),), (self._names.service_identity(name),)
        certify(views, user, Subject(WORKLOAD_AUTHORITY, name, user, hosts, uris), nodes)

        site = self._site(name, spec)
        ingress_nodes = self.ingress_nodes if site else []
        views.add(f"services/{name}/site", site, [*nodes, *ingress_nodes] if site else ())
        if policy:
            views.add(f"services/{name}/policy", policy, [*nodes, *ingress_nodes])
            views.require(steps.MTLS, "MTLSReady", nodes)
            identity = (self._names.ingress_identity,)
            subject = Subject(WORKLOAD_AUTHORITY, "ingress", wire.PROXY_USER, uris=identity)
            certify(views, wire.INGRESS_CERTIFICATE, subject, ingress_nodes)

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


def _build(sources: Sources, views: Views) -> None:
    builder, counts = _Builder(sources, views), Counter[str]()
    for name, record in sorted(sources.services.items(), key=lambda item: (item[1].since, item[0])):
        sent = {k: p for k, p in record.instances.items() if p.node in sources.hosts and p.assigned}
        builder.add(name, record, sent)
        counts.update(placed.node for placed in sent.values())
    for node, count in counts.items():
        views.require(steps.INSTANCES, "InstancesReady", [node], instances=count)
    views.require(steps.INGRESS, "IngressReady", builder.ingress_nodes)


FEATURE = Feature(
    _build,
    reads=lambda inputs: inputs.services,
    reads_of_node=lambda inputs: (
        inputs.contact,
        inputs.report and (inputs.report.instances, inputs.report.service_errors),
    ),
    in_use=lambda inputs: inputs.services,
)
# Which revision a node has applied matters only while a rollout waits for it.
ROLLOUTS = Feature(
    reads_of_node=lambda inputs: (
        inputs.node and (inputs.node.status.applied_revision, inputs.node.status.failed_attempt)
    ),
    in_use=lambda inputs: any(
        placed.pending_revision
        for record in inputs.services.values()
        for placed in record.instances.values()
    ),
)
