"""A cluster's services: scheduling them all, and their part of the mesh's document."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.service import NodeServiceSpec, Strategy, TlsMode
from nodemesh.api.traffic import MtlsMode
from nodemesh.planning.core import references
from nodemesh.planning.core.records import WORKLOAD_AUTHORITY, Placed, ServiceRecord
from nodemesh.planning.services import exposed
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.scheduling import Fleet, HostView, Schedule, schedule
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import services as wire
from nodemesh.protocol.mesh import Private, Subject
from nodemesh.protocol.names import Names


def specs_of(record: ServiceRecord) -> dict[str, NodeServiceSpec]:
    return {key: NodeServiceSpec.model_validate(spec) for key, spec in record.versions.items()}


def schedule_all(
    records: Mapping[str, ServiceRecord],
    hosts: Mapping[str, HostView],
    secrets: Secrets,
    now: datetime,
    cluster: NodeClusterSpec,
) -> dict[str, Schedule]:
    """A service whose selector names a pool or class that `cluster` lacks stays as it is."""
    fleet = Fleet(hosts, now)
    for record in records.values():
        for placed in record.instances.values():
            fleet.occupy(placed)
    schedules = {}
    for name, record in sorted(records.items()):
        spec = specs_of(record)[record.version]
        if any(references.to_groups(spec, cluster)):
            schedules[name] = Schedule(record, 0, 0, None)
            continue
        blocked = isinstance(exposed.program(spec, secrets), Problem)
        schedules[name] = schedule(name, record, spec, fleet, may_start=not blocked)
    return schedules


def _instance(placed: Placed, spec: NodeServiceSpec) -> wire.Instance:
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


@dataclass
class ServicePlan:
    services: dict[str, wire.Service] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    private: defaultdict[str, Private] = field(default_factory=lambda: defaultdict(Private))


class _Planner:
    def __init__(self, cluster: NodeClusterSpec, fronts: list[str], secrets: Secrets) -> None:
        self.plan = ServicePlan()
        self._cluster, self._fronts, self._secrets = cluster, fronts, secrets
        self._names = Names(cluster.dns.domain)
        self._claims: dict[str, str] = {}

    def add(self, name: str, record: ServiceRecord, instances: dict[str, Placed]) -> None:
        specs = specs_of(record)
        spec, policy = specs[record.version], _policy(name, self._cluster)
        if isinstance(problem := exposed.program(spec, self._secrets), Problem):
            self.plan.problems[name] = problem
        if broken := references.as_problem(references.to_groups(spec, self._cluster)):
            self.plan.problems.setdefault(name, broken)
        workloads = {
            version: _workload(name, old, self._secrets, spec.strategy)
            for version, old in specs.items()
        }
        user = wire.service_user(name)
        hosts, uris = (self._names.service(name),), (self._names.service_identity(name),)
        for key, placed in instances.items():
            private = self.plan.private[placed.node]
            private.workloads[key] = workloads[placed.version]
            private.certificates[user] = Subject(WORKLOAD_AUTHORITY, name, user, hosts, uris)
        site = self._site(name, spec)
        if site and policy:
            identity = (self._names.ingress_identity,)
            subject = Subject(WORKLOAD_AUTHORITY, "ingress", wire.PROXY_USER, uris=identity)
            self._certify_fronts(wire.INGRESS_CERTIFICATE, subject)
        listed = {key: _instance(p, specs[p.version]) for key, p in instances.items()}
        self.plan.services[name] = wire.Service(listed, spec.external is not None, site, policy)

    def _site(self, name: str, spec: NodeServiceSpec) -> wire.Site | None:
        if spec.ingress is None:
            return None
        tls, asked = spec.ingress.tls, sorted(set(spec.ingress.hosts))
        hosts = tuple(host for host in asked if self._claims.setdefault(host, name) == name)
        if lost := [host for host in asked if host not in hosts]:
            message = f"the host name {lost[0]} belongs to the older {self._claims[lost[0]]}"
            self.plan.problems.setdefault(name, Problem("HostNameTaken", message))
        if not self._fronts:
            message = "no member serves ingress; set `ingress: true` on a Node, pool or class"
            self.plan.problems.setdefault(name, Problem("NoIngressNode", message, lasting=False))
        if not hosts:
            return None
        if tls.secret_name:
            pair = exposed.key_pair(self._secrets, tls.secret_name)
            if isinstance(pair, Problem):
                self.plan.problems.setdefault(name, pair)
                return None
            for node in self._fronts:
                self.plan.private[node].site_keys[name] = pair
        if tls.mode is TlsMode.INTERNAL:
            subject = Subject(WORKLOAD_AUTHORITY, name, hosts=hosts)
            self._certify_fronts(wire.site_certificate(name), subject)
        return wire.Site(hosts, tls.mode.value)

    def _certify_fronts(self, name: str, subject: Subject) -> None:
        for node in self._fronts:
            self.plan.private[node].certificates[name] = subject


def plan_services(
    cluster: NodeClusterSpec,
    records: Mapping[str, ServiceRecord],
    ingress: Mapping[str, bool],
    secrets: Secrets,
) -> ServicePlan:
    """`ingress` has an entry for every peer."""
    planner = _Planner(cluster, [node for node, serves in ingress.items() if serves], secrets)
    for name, record in sorted(records.items(), key=lambda item: (item[1].since, item[0])):
        sent = {k: p for k, p in record.instances.items() if p.node in ingress and p.assigned}
        planner.add(name, record, sent)
    return planner.plan
