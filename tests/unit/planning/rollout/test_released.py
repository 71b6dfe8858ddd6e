"""A spec that the first release placed keeps its version and its instances' IDs."""

from ipaddress import IPv4Address

import pytest

from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import InstanceRecord
from nodemesh.planning.services.scheduling import instance_id, version_of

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
