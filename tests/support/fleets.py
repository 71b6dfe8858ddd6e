"""Fleets for the disruption budget, in which every host runs every service."""

from datetime import UTC, datetime

from msgspec.structs import replace

from nodemesh.api.base import Truth
from nodemesh.api.node import NodeStatus
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord, Traits
from nodemesh.planning.disruption.fleet import INGRESS_READY, Fleet
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol.report import InstanceState, Liveness, Report
from tests.support.planning import fleet

NOW = datetime(2026, 1, 1, microsecond=1, tzinfo=UTC)
SPEC = NodeServiceSpec(
    cluster="mesh",
    command=["x"],
    every_node=True,
    strategy="Recreate",
    ports=[{"name": "http", "port": 80, "publish": 8080}],
)
SERVING = NodeStatus(
    conditions=[
        {"type": INGRESS_READY, "status": Truth.TRUE, "reason": "Verified", "message": ""}
        | {"lastTransitionTime": NOW, "observedGeneration": 1}
    ]
)


def uniform_fleet(size, services=("web",), *, connected=True, ingress=False, version="1"):
    (member,) = fleet(1).values()
    traits = Traits("worker", ingress=ingress)
    member = replace(member, traits=traits, permissions=("host-deployments",))
    names = [f"n{n:05}" for n in range(size)]

    def host(node):
        states = {service + node: InstanceState(True) for service in services}
        report = Report(Liveness(1, "converged"), instances=states)
        return HostView(member, report if connected else None, status=SERVING)

    def record(service):
        placed = {service + node: InstanceRecord(node, "1", member.address) for node in names}
        return ServiceRecord("mesh", (), version, {version: SPEC.document()}, placed)

    return Fleet({node: host(node) for node in names}, {name: record(name) for name in services})
