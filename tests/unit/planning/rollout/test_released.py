"""A spec that the first release placed keeps its instances, and how they are treated."""

from ipaddress import IPv4Address

import pytest

from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import InstanceRecord
from nodemesh.planning.services.scheduling import instance_id, version_of
from tests.support.model_cluster import ModelCluster

HTTP = {"name": "h", "port": 80}
FROM_SECRET = {"name": "B", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
SITE = {
    "ports": [{"name": "u", "port": 53, "protocol": "UDP"}, HTTP],
    "healthCheck": {"httpPath": "/", "interval": "1s", "failureThreshold": 5},
    "ingress": {"hosts": ["a.test"]},
}


@pytest.mark.parametrize(
    ("fields", "restart", "released_id"),  # As the code of release 0.1 computes them.
    [
        ({}, None, "f09d253365"),
        ({}, "now", "832feadb5c"),
        ({"env": [{"name": "A", "value": ""}, FROM_SECRET]}, None, "fafd2b91fb"),
        (SITE, None, "630ed779d7"),
        ({"command": None, "external": {"nodes": ["a"]}, "ports": [HTTP]}, None, "77cca4d025"),
    ],
)
def test_an_instance_has_the_id_that_the_release_gave_it(fields, restart, released_id):
    spec = NodeServiceSpec.model_validate({"cluster": "c", "command": ["x"]} | fields)
    placed = InstanceRecord("a", version_of(spec, restart), IPv4Address("10.1.0.2"))
    assert instance_id("web", placed) == released_id


@pytest.mark.parametrize("fields", [{}, {"restartAfter": "30s"}, {"startPeriod": "1m"}])
def test_only_a_new_field_has_an_http_error_restart_an_instance(fields):
    cluster = ModelCluster("a")
    cluster.want(ports=[HTTP], healthCheck={"httpPath": "/"} | fields)
    cluster.settle()
    (workload,) = cluster.hosts["a"].started
    assert (workload.check.restart_after, workload.check.restart_on_status) == (30, bool(fields))
