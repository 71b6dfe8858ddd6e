"""A cluster's services: scheduling them all, and their part of the views."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.service import NodeServiceSpec, Strategy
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
from nodemesh.planning.services import exposed, images, program
from nodemesh.planning.services.capacity import Capacity, Claim
from nodemesh.planning.services.certificates import certify
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.record import pruned
from nodemesh.planning.services.rollout import scheduler
from nodemesh.planning.services.scheduling import Hosts, Schedule
from nodemesh.planning.services.sites import Sites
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


def claims_of(records: Mapping[str, ServiceRecord]) -> Iterator[Claim]:
    for record in records.values():
        specs = specs_of(record)
        for placed in record.instances.values():
            yield Claim.of(placed.node, placed.address, specs[placed.version])


def _is_hosted(placed: InstanceRecord, hosts: Hosts) -> bool:
    host = hosts.get(placed.node)
    return host is not None and (
        placed.address in host.member.workload_cidr or placed.address == host.member.address
    )


def schedule_all(
    records: Mapping[str, ServiceRecord],
    hosts: Hosts,
    secrets: Secrets,
    now: datetime,
    cluster: NodeClusterSpec,
    next_revision: int = 0,
    jobs: Iterable[Claim] = (),
) -> dict[str, Schedule]:
    """A service whose selector names a pool or class that `cluster` lacks stays as it is."""
    capacity = Capacity(hosts, [*claims_of(records), *jobs])
    ingress_nodes = [name for name, host in hosts.items() if host.member.traits.ingress]
    schedules = {}
    for name, record in sorted(records.items()):
        spec = specs_of(record)[record.version]
        if any(references.to_groups(spec, cluster)):
            schedules[name] = Schedule(record)
            continue
        hosted = {key: p for key, p in record.instances.items() if _is_hosted(p, hosts)}
        record = replace(record, instances=hosted)
        if spec.external:
            result = scheduler.schedule_external(name, record, spec.external, capacity)
        else:
            may_start = not isinstance(program.build(spec, secrets), Problem)
            routers = _routers(name, spec, cluster, records, ingress_nodes)
            result = scheduler.schedule(
                name, record, spec, capacity, routers, now, next_revision, may_start=may_start
            )
        schedules[name] = replace(result, record=pruned(result.record))
    return schedules


def _instance(placed: InstanceRecord, spec: NodeServiceSpec) -> wire.Instance:
    ports = tuple(wire.NamedPort(p.name, p.protocol.wire, p.port) for p in spec.ports)
    return wire.Instance(placed.node, placed.address, ports, spec.http_port, placed.retiring)


def _workload(
    name: str, spec: NodeServiceSpec, secrets: Secrets, strategy: Strategy | None, image: str | None
) -> wire.Workload:
    health, built = spec.health_check, program.build(spec, secrets, image)
    check = wire.Check(
        interval=health.interval.total_seconds(),
        timeout=health.timeout.total_seconds(),
        failures=health.failure_threshold,
        port=None if health.command else spec.tcp_port(health.port),
        path=health.http_path,
        command=health.command or (),
        start_period=health.start_period.total_seconds() if health.start_period else None,
        restart_after=health.restart_after.total_seconds(),
    )
    runnable = None if isinstance(built, Problem) else built
    drain_time = spec.drain_time.total_seconds()
    return wire.Workload(
        name, check, runnable, strategy.value if strategy else None, drain_time, program.stop(spec)
    )


def _policy(name: str, cluster: NodeClusterSpec) -> wire.Policy | None:
    policies = [policy for policy in cluster.mtls_policies.values() if policy.target == name]
    callers = tuple(sorted({caller for policy in policies for caller in policy.callers}))
    strict = any(policy.mode is MtlsMode.STRICT for policy in policies)
    return wire.Policy(callers, strict) if policies else None


class _Builder:
    def __init__(self, sources: Sources, views: Views) -> None:
        self._cluster, self._secrets, self._views = sources.spec, sources.secrets, views
        self.ingress_nodes = [name for name, m in sources.hosts.items() if m.traits.ingress]
        self._problems = views.service_problems
        self._names = Names(sources.spec.dns.domain)
        self._sites = Sites(sources, views, self.ingress_nodes)

    def add(self, name: str, record: ServiceRecord, instances: dict[str, InstanceRecord]) -> None:
        views, specs = self._views, specs_of(record)
        spec, policy = specs[record.version], _policy(name, self._cluster)
        if isinstance(problem := program.build(spec, self._secrets), Problem):
            self._problems[name] = problem
        if refusal := exposed.refusal(program.sources(spec), self._secrets):
            self._problems[name] = refusal
        if broken := references.as_problem(references.to_groups(spec, self._cluster)):
            self._problems.setdefault(name, broken)
        # Every node answers DNS queries for the service.
        listed = {key: _instance(p, specs[p.version]) for key, p in instances.items()}
        views.add(f"services/{name}", wire.Service(listed, spec.external is not None))

        workloads = {
            v: _workload(name, s, self._secrets, spec.strategy, record.images.get(v))
            for v, s in specs.items()
        }
        if UNKNOWN_VERSION in workloads:  # It keeps running if it runs, and is never started.
            workloads[UNKNOWN_VERSION] = replace(workloads[UNKNOWN_VERSION], program=None)
        for key, placed in instances.items():
            views.add(f"private/duties/{key}", workloads[placed.version], [placed.node])
        images.add_to_views(views, record, specs, self._secrets)
        nodes, user = {placed.node for placed in instances.values()}, wire.service_user(name)
        hosts, uris = (self._names.service(name),), (self._names.service_identity(name),)
        certify(views, user, Subject(WORKLOAD_AUTHORITY, name, user, hosts, uris), nodes)

        ingress_nodes = self._sites.add(name, spec, nodes)
        if policy:
            views.add(f"services/{name}/policy", policy, [*nodes, *ingress_nodes])
            views.require(steps.MTLS, "MTLSReady", nodes)
            identity = (self._names.ingress_identity,)
            subject = Subject(WORKLOAD_AUTHORITY, "ingress", wire.PROXY_USER, uris=identity)
            certify(views, wire.INGRESS_CERTIFICATE, subject, ingress_nodes)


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
        inputs.report
        and (inputs.report.instances, inputs.report.service_errors, inputs.report.images),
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
