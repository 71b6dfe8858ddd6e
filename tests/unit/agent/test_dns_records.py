"""The name server's answers."""

from ipaddress import IPv4Address, IPv4Network

import dns.message
import dns.name
import dns.rcode
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.features.discovery import serf
from nodemesh.agent.nameserver.records import Records
from nodemesh.agent.nameserver.zone import Zone
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.services import MAX_INSTANCES_PER_NODE, Instance

ADDRESS = IPv4Address("10.240.0.1")


def records(states, status="alive"):
    instances = {
        key: Instance("a", IPv4Address("10.208.0.2") + n, retiring=state.retiring)
        for n, (key, state) in enumerate(states.items())
    }
    ranges = (IPv4Network("10.240.0.0/16"), IPv4Network("10.208.0.0/12"))
    zone = Zone(
        1,
        "mesh.internal",
        "a",
        IPv4Network("10.208.0.0/24"),
        ranges,
        "",
        {"a": ADDRESS},
        {"web": instances},
    )
    name = serf.member_name("a", ADDRESS)
    member = serf.GossipMember(name, status, {"protocol": "1", "healthy": serf.health_tag(states)})
    return Records(zone, "digest", {name: member}), instances


def ask(table, name, kind="A"):
    return table.answer(dns.message.make_query(name, kind))


@given(
    st.lists(
        st.builds(InstanceState, st.booleans(), st.booleans(), st.just(0), st.just("")), max_size=6
    ),
    st.sampled_from(["alive", "failed"]),
)
def test_only_healthy_instances_are_named_and_draining_ones_only_as_a_last_resort(listed, status):
    states = {str(n) * 10: state for n, state in enumerate(listed)}
    table, instances = records(states, status)
    healthy = [key for key, state in states.items() if state.ready and status == "alive"]
    expected = [key for key in healthy if not states[key].retiring] or healthy
    found = {
        str(record) for rrset in ask(table, "web.svc.mesh.internal").answer for record in rrset
    }
    assert found == {str(instances[key].address) for key in expected}


@given(
    st.lists(st.binary(min_size=1, max_size=20), max_size=4),
    st.sampled_from(["A", "ANY", "SRV", "TYPE999"]),
)
def test_any_name_in_the_zone_is_answered_here_and_no_other(labels, kind):
    table, _ = records({})
    inside = ask(table, dns.name.Name([*labels, b"mesh", b"internal", b""]), kind)
    assert inside.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)
    assert inside.to_wire()
    assert ask(table, dns.name.Name([*labels, b"notmesh", b"internal", b""]), kind) is None


def test_a_full_nodes_health_fits_in_gossip():
    states = {f"{n:05x}00000": InstanceState(True) for n in range(MAX_INSTANCES_PER_NODE)}
    assert len(serf.health_tag(states)) + len("healthy" + "protocol1") + 12 <= 512
