"""Who gets a host name, a path or a published port, and what each node is told of it."""

import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from nodemesh.agent.core.revocation import without_revoked
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.ingress import Ingress
from nodemesh.api.service import NodeService
from nodemesh.manifests import conflicts
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord, Traits
from nodemesh.planning.features import build_views
from nodemesh.protocol import access
from tests.support.planning import fleet

FLEET = {name: replace(member, step_versions={"ingress": 2}) for name, member in fleet(3).items()}
FLEET["n0"] = replace(FLEET["n0"], traits=Traits("worker", ingress=True))
STRICT = {"mtlsPolicies": {"p": {"to": "s0", "from": ["s0"], "mode": "Strict"}}}


def spec(publish=None, protocol="TCP", port=8080, **ingress):
    listed = {"name": "main", "port": port, "protocol": protocol}
    ports = [listed | ({"publish": publish} if publish else {})]
    return {"cluster": "c", "command": ["/bin/x"], "ports": ports} | (
        {"ingress": ingress} if ingress else {}
    )


def record(age, document):
    instances = {f"{age:010x}": InstanceRecord("n1", "v", FLEET["n1"].workload_cidr[2 + age])}
    return ServiceRecord("c", (datetime.fromtimestamp(age, UTC),), "v", {"v": document}, instances)


def views_of(records, members=FLEET, **cluster):
    cluster = NodeClusterSpec.model_validate(cluster)
    return build_views(Sources("c", cluster, "id", "key", members, records))


def planned(*specs, **more):
    return views_of({f"s{age}": record(age, each) for age, each in enumerate(specs)}, **more)


def reasons(views):
    return {name: problem.reason for name, problem in views.service_problems.items()}


def validated(*specs, **cluster):
    services = {
        f"s{age}": NodeService.model_validate({"metadata": {"name": f"s{age}"}, "spec": each})
        for age, each in enumerate(specs)
    }
    ports = conflicts.of_published_ports(services, NodeClusterSpec.model_validate(cluster))
    return dict([*conflicts.of_services(services), *ports])


@pytest.mark.parametrize(
    ("specs", "cluster", "refused", "words"),
    [
        ([spec(5432), spec(5432)], {}, {"s1": "PortTaken"}, "s0 publishes it too"),
        ([spec(5432), spec(5432, "UDP")], {}, {}, ""),
        ([spec(51820, "UDP"), spec(51820)], {}, {"s0": "PortTaken"}, "WireGuard"),
        ([spec(15443)], {}, {"s0": "PortTaken"}, "mutual TLS"),
        ([spec(80), spec(443)], {}, {}, ""),
        ([spec(80), spec(443), spec(hosts=["a"])], {}, {"s0": "PortTaken"}, "ingress of s2"),
        ([spec(443), spec(hosts=["a"], tls={"mode": "Internal"})], {}, {"s0": "PortTaken"}, "s1"),
        ([spec(9000), spec(9000)], STRICT, {"s0": "PortClosed"}, "Strict"),
        ([spec(hosts=["a.b"]), spec(hosts=["*.b"]), spec(hosts=["a.b"], paths=["/x"])], {}, {}, ""),
        ([spec(hosts=["a"], paths=[p]) for p in ("/x", "/x/")], {}, {"s1": "HostNameTaken"}, "a/x"),
        (
            [spec(hosts=["a"]), spec(hosts=["a"], paths=["/x"], tls={"mode": "Internal"})],
            {},
            {"s1": "TlsConflict"},
            "s0 serves a with the TLS mode None",
        ),
    ],
)
def test_the_planner_and_validate_refuse_the_same_and_say_why(specs, cluster, refused, words):
    views, faults = planned(*specs, **cluster), validated(*specs, **cluster)
    assert reasons(views) == refused
    assert faults.keys() == refused.keys()
    for name in refused:
        assert words in views.service_problems[name].message
        assert words in faults[name][1]
        service = views.of("n0").assignment().mesh.services[name]
        assert (service.site, service.published) == (None, ())


@pytest.mark.parametrize("seed", range(20))
def test_each_route_has_one_service_and_each_name_one_tls_mode(seed):
    chance = random.Random(seed)
    specs = [
        spec(
            hosts=chance.choices(["a.x", "b.x", "*.x", "*.a.x"], k=2),
            paths=chance.choices(["/", "/p", "/p/", "/p/q"], k=2),
            tls={"mode": chance.choice(["None", "Internal"])},
        )
        for _ in range(6)
    ]
    services = planned(*specs).of("n0").assignment().mesh.services
    served = [(r, s.site.tls) for s in services.values() if s.site for r in s.site.all_routes]
    assert len({route for route, _ in served}) == len(served)
    assert len({(route.host, tls) for route, tls in served}) == len({r.host for r, _ in served})
    assert services["s0"].site.all_hosts == sorted(set(specs[0]["ingress"]["hosts"]))


@pytest.mark.parametrize(
    "ingress",
    [
        *({"hosts": [host]} for host in ("*", "a.*.b", "*a.b", "*.*.b", "A.b", "a.b.", "a.b/x")),
        *({"hosts": ["a"], "paths": [p]} for p in ("x", "/x/*", "/a//b", "/a/..", "/{x}", "/a\n")),
        {"hosts": ["*.b"], "tls": {"mode": "ACME"}},
    ],
)
def test_what_cannot_be_served_is_refused(ingress):
    with pytest.raises(ValidationError):
        Ingress.model_validate(ingress)


def test_an_old_agent_is_named_and_gets_only_what_it_can_read():
    def with_old(node):
        members = FLEET | {node: replace(FLEET[node], step_versions={})}
        return planned(spec(5432), spec(hosts=["a.b", "*.b"]), spec(hosts=["c"]), members=members)

    views = with_old("n0")
    assert reasons(views) == {"s0": "AgentTooOld", "s1": "AgentTooOld"}
    assert "n0" in views.service_problems["s0"].message
    assert "publish" not in views.of("n0").requirements
    assert views.of("n0").assignment().published == {}
    assert views.of("n0").get("services/s1/site").hosts == ("a.b",)

    views = with_old("n1")
    assert reasons(views) == {"s0": "AgentTooOld"}
    assert views.of("n0").get("services/s0/published")[0].targets == {}


def test_each_instance_is_opened_on_its_own_versions_port_to_the_ingress_nodes_alone():
    old = record(0, spec(5432, port=1000))
    new = InstanceRecord("n1", "w", FLEET["n1"].workload_cidr[9])
    both = replace(
        old,
        version="w",
        versions=old.versions | {"w": spec(5432, port=2000)},
        instances=old.instances | {"a" * 10: new},
    )
    views = views_of({"s0": both})
    (opening,) = (o for o in access.openings(views.of("n1").assignment()) if o.kind == "published")
    assert opening.sources == [FLEET["n0"].workload_cidr[1]]
    opened = [(*target.blocks, target.ports[0].first) for target in opening.targets]
    assert opened == [(old.instances["0" * 10].address, 1000), (new.address, 2000)]
    assert views.of("n2").get("services/s0/published") is None


def test_a_port_or_path_is_withdrawn_even_if_the_rest_of_the_revision_fails():
    def assignment(publish, *paths):
        return planned(spec(publish, hosts=["a"], paths=paths)).of("n0").assignment()

    left = without_revoked(assignment(1, "/x", "/y"), assignment(2, "/y", "/z").mesh).services["s0"]
    assert (left.published, [*map(str, left.site.all_routes)]) == ((), ["a/y"])
