"""Aliases, from a service's spec to the name server's answers."""

from datetime import UTC, datetime
from ipaddress import IPv4Address

import dns.message
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh.agent.features.discovery import serf
from nodemesh.agent.nameserver.records import Records
from nodemesh.agent.nameserver.zone import Zone
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord
from nodemesh.planning.features import build_views
from nodemesh.protocol.report import InstanceState
from tests.support.planning import fleet

OLD, NEW = fleet(2).values()
MEMBERS = {"old": OLD, "new": replace(NEW, step_versions={"dns": 2})}
INSTANCE = NEW.workload_cidr[9]


def key(age):
    return str(age) * 10


def plan(**specs):
    """The services are given from the oldest to the youngest."""
    services = {
        name: ServiceRecord(
            "c",
            (datetime(2026, 1, 1 + age, tzinfo=UTC),),
            "v",
            {"v": {"cluster": "c", "command": ["true"], **spec}},
            {key(age): InstanceRecord("new", "v", NEW.workload_cidr[2 + age])},
        )
        for age, (name, spec) in enumerate(specs.items())
    }
    return build_views(Sources("c", NodeClusterSpec(), "id", "key", MEMBERS, services))


def resolve(views, name, healthy=range(4), client=INSTANCE, status="alive"):
    """The ages of the services that the name leads to, or None if it is forwarded."""
    states = {key(age): InstanceState(True, False, 0, "") for age in healthy}
    tags = {"protocol": "1", "healthy": serf.health_tag(states)}
    member = serf.GossipMember(serf.member_name("new", NEW.address), status, tags)
    records = Records(Zone.of(views.of("new").assignment()), "digest", {member.name: member})
    response = records.answer(dns.message.make_query(name, "A"), client)
    if response is None:
        return None
    found = (IPv4Address(str(record)) for rrset in response.answer for record in rrset)
    return sorted(int(address) - int(NEW.workload_cidr[2]) for address in found)


def test_an_alias_leads_where_the_name_of_its_service_does():
    views = plan(web={}, db={"aliases": ["my_db", "db.shop.test"]})
    assert resolve(views, "My_DB.svc.mesh.internal") == [1]
    assert resolve(views, "db.shop.test.svc.mesh.internal") == [1]
    assert resolve(views, "my_db.svc.mesh.internal", healthy=[0]) == []


def test_only_instances_get_an_alias_without_the_domain():
    views = plan(db={"aliases": ["db.shop.test"]})
    assert resolve(views, "db.shop.test") == [0]
    assert resolve(views, "db.shop.test", client=NEW.address) is None
    assert resolve(views, "other.shop.test") is None


def test_an_alias_cannot_take_the_name_of_an_instance_or_a_node():
    names = [f"{key(0)}.web", "new.nodes.mesh.internal"]
    views = plan(web={}, thief={"aliases": names})
    assert resolve(views, f"{key(0)}.web.svc.mesh.internal") == [0]
    assert resolve(views, "new.nodes.mesh.internal") != [1]


def test_unhealthy_instances_are_named_only_on_request_and_on_a_live_node():
    views = plan(web={}, db={"resolveWhenUnhealthy": True, "aliases": ["store"]})
    assert resolve(views, "web.svc.mesh.internal", healthy=[]) == []
    assert resolve(views, "db.svc.mesh.internal", healthy=[]) == [1]
    assert resolve(views, "store.svc.mesh.internal", healthy=[]) == [1]
    assert resolve(views, "db.svc.mesh.internal", healthy=[], status="failed") == []


def test_an_older_agent_gets_the_view_that_it_had():
    before, after = plan(db={}), plan(db={"aliases": ["store"], "resolveWhenUnhealthy": True})
    assert after.of("old").digest == before.of("old").digest
    assert after.of("new").digest != before.of("new").digest


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c", "x", "y"])), min_size=3, max_size=3))
def test_a_name_has_one_owner_and_each_loser_is_told(wishes):
    names = ["c", "a", "b"]
    views = plan(**{n: {"aliases": wish[:16]} for n, wish in zip(names, wishes, strict=True)})
    losers = set()
    for age, wish in enumerate(wishes):
        for alias in wish[:16]:
            oldest = next(n for n, other in enumerate(wishes) if alias in other[:16])
            owner = names.index(alias) if alias in names else oldest
            assert resolve(views, f"{alias}.svc.mesh.internal") == [owner]
            losers |= {names[age]} if owner != age else set()
    assert {name: p.reason for name, p in views.service_problems.items()} == dict.fromkeys(
        losers, "AliasTaken"
    )
