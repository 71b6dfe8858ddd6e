"""The scheduler, the views and the status of services, run as pure functions on model hosts."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import AgentInfo, NodeStatus
from nodemesh.api.service import RESTART_ANNOTATION, NodeService
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import ServiceRecord, Traits
from nodemesh.planning.core.views import Views
from nodemesh.planning.disruption.record import DisruptionRecord
from nodemesh.planning.network import firewall
from nodemesh.planning.preview import services as preview
from nodemesh.planning.services import view, volumes
from nodemesh.planning.services.exposed import Exposed, Source
from nodemesh.planning.services.record import with_spec
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.services.status import describe_service
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import Private
from nodemesh.protocol.report import Liveness, Report
from nodemesh.protocol.services import Service
from tests.support import invariants
from tests.support.model_host import IMAGE, ModelHost, digest
from tests.support.planning import fleet

DATA = [{"name": "data", "mountPath": "/data"}]
_START = datetime(2026, 1, 1, tzinfo=UTC)
_CONVERGED = Liveness(1, "converged")


class ModelCluster:
    """Each `step` is one plan, which the connected hosts then apply and report on."""

    def __init__(self, names="abc"):
        self.now, self.spec = _START, NodeClusterSpec()
        self.registry = {IMAGE: digest(1)}
        self.hosts = {name: ModelHost(self.registry) for name in names}
        self.members = dict(zip(names, fleet(len(names)).values(), strict=True))
        self.records, self.services, self.schedules = {}, {}, {}
        self.secrets, self.offline, self.held = {}, {}, set()
        self.disruptions = DisruptionRecord()
        seen = NodeStatus(agent=AgentInfo.model_construct())
        self.node_statuses = dict.fromkeys(names, seen)
        for name in names:
            self.edit_node(name, permissions=("services",), step_versions={"instances": 2})

    def edit_node(self, name, maintenance=False, **fields):
        traits = Traits("worker", maintenance=maintenance)
        self.members[name] = replace(self.members[name], traits=traits, **fields)

    def set_secret(self, name, **data):
        self.secrets[Source("Secret", name)] = Exposed(
            True, {k: v.encode() for k, v in data.items()}
        )

    def _recorded(self, name, restart, spec):
        metadata = {"name": name, "annotations": {RESTART_ANNOTATION: restart} if restart else {}}
        metadata["creationTimestamp"] = _START
        spec = {"cluster": "mesh", "image": IMAGE, "command": ["good"], "drainTime": "1s"} | spec
        service = NodeService.model_validate({"metadata": metadata, "spec": spec})
        return service, with_spec(self.records.get(name, ServiceRecord()), service, self.now)

    def want(self, name="web", restart=None, **spec):
        self.services[name], self.records[name] = self._recorded(name, restart, spec)

    def delete(self, name="web"):
        self.records[name] = replace(self.records[name], deleting=True)
        self.settle()
        assert not self.records[name].instances
        self.records[name] = volumes.remains(self.records[name])

    def _live(self):
        return {name: record for name, record in self.records.items() if record.cluster}

    def _host_views(self):
        def view_of(name, member):
            host = self.hosts[name]
            report = None if name in self.offline else Report(_CONVERGED, **host.report())
            since, status = self.offline.get(name), self.node_statuses[name]
            taken = self.disruptions.hosts.get(name)
            return HostView(member, report, since, status, host.identity, taken)

        return {name: view_of(name, member) for name, member in self.members.items()}

    def step(self, seconds=5):
        self.now += timedelta(seconds=seconds)
        hosts = self._host_views()
        self.schedules = view.schedule_all(
            self._live(), hosts, self.secrets, self.now, self.spec, held=self.held
        )
        self.records |= {name: schedule.record for name, schedule in self.schedules.items()}
        self.views = Views()
        sources = Sources(
            *("mesh", self.spec, "id", "", self.members, self._live(), self.secrets),
            out_of_service=self.disruptions.out_of_service,
        )
        for feature in (view.FEATURE, firewall.FEATURE):
            feature.build(sources, self.views)
        for host in self.hosts.values():
            host.tick()
        for name in self.members.keys() - self.offline.keys():
            sent = self.views.of(name).patch_from(None)
            services = codec.from_document(sent.get("services", {}), dict[str, Service])
            private = codec.from_document(sent.get("private", {}), Private)
            self.hosts[name].follow(SimpleNamespace(services=services, private=private))

    def settle(self, name="web"):
        """Step until nothing changes, and return the nodes on which the service runs."""
        quiet = 0
        for _ in range(200):
            before = dict(self.records)
            self.step()
            quiet = quiet + 1 if self.records == before else 0
            if quiet == 3:
                return "".join(node for node, _, _ in self.running(name))
        raise AssertionError("the scheduler never comes to rest")

    def running(self, name="web"):
        """The node, workload and digest of each process, hooks too."""
        return [
            (node, workload, image)
            for node, host in self.hosts.items()
            for workload, image in host.running.values()
            if workload.service == name
        ]

    def commands(self, name="web"):
        return [workload.program.command[0] for _, workload, _ in self.running(name)]

    def serving(self):
        states = [s for host in self.hosts.values() for s in host.report()["instances"].values()]
        return sum(state.ready and not state.retiring for state in states)

    def hooks(self):
        return [workload for host in self.hosts.values() for workload in host.hooks]

    def holders(self, name="web"):
        return "".join(node for node, host in self.hosts.items() if host.volumes[name])

    def status(self, name="web"):
        problems = self.views.service_problems
        plan = Plan(self.spec, False, None, None, {}, {}, frozenset(), self.schedules, problems)
        plan = Plan(**vars(plan) | {"node_names": frozenset(self.hosts)})
        reports = {n: host.report for n, host in self._host_views().items() if host.report}
        service = self.services[name]
        status = describe_service(service, plan, reports, set(reports), None, self.now)
        invariants._check_service(service.but(status=status).document())
        return status

    def ready(self, name="web"):
        condition = self.status(name).condition("Ready")
        return f"{condition.reason}: {condition.message}"

    def plan(self, name="web", restart=None, **spec):
        """What `nodemesh plan` says of this spec."""
        edited = self._live() | {name: self._recorded(name, restart, spec)[1]}
        after = preview.rolled_out(edited, self._host_views(), self.secrets, self.now, self.spec)
        effects = [
            *preview.of_services(self.records, {n: s.record for n, s in after.items()}),
            *preview.of_obstacles(self.schedules, after),
        ]
        return [f"{'WARNING ' * e.warning}{''.join(e.hosts)}: {e.text}" for e in effects]
