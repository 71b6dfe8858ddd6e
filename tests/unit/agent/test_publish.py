"""Where a published port leads, which connections end, and when a host counts as dead."""

from ipaddress import IPv4Address

import pytest

from nodemesh.agent.core.subsystem import ReachablePeers
from nodemesh.agent.features.proxy import acme
from nodemesh.agent.features.publish import routing
from nodemesh.agent.features.publish.conntrack import Connection, Endpoint
from nodemesh.agent.features.publish.liveness import Liveness
from tests.support.rulesets import NETWORK

OWN, CLIENT = Endpoint(IPv4Address("192.0.2.11"), 53), Endpoint(IPv4Address("192.0.2.99"), 4000)
SERVING, DRAINING, SICK, GONE = (Endpoint(NETWORK.workload_cidr[n], 53) for n in range(2, 6))
ELSEWHERE = Endpoint(IPv4Address("172.17.0.2"), 53)
TARGETS = routing.Targets(
    frozenset([SERVING]), frozenset([SERVING, DRAINING]), frozenset([SERVING, DRAINING, SICK])
)


@pytest.mark.parametrize(
    ("protocol", "answered", "ended"),
    [
        ("tcp", True, {GONE}),
        ("tcp", False, {DRAINING, SICK, GONE}),
        ("udp", True, {SICK, GONE, OWN}),
    ],
)
def test_only_our_own_connections_that_lead_nowhere_are_ended(protocol, answered, ended):
    def ends(dialled, server):
        connection = Connection(protocol, CLIENT, dialled, server, server != dialled, answered)
        return routing.is_misdirected(connection, TARGETS, [OWN.address], NETWORK.ranges)

    assert {to for to in (SERVING, DRAINING, SICK, GONE, OWN, ELSEWHERE) if ends(OWN, to)} == ended
    assert not ends(ELSEWHERE, ELSEWHERE)


def test_a_host_is_dead_only_if_it_ignores_pings_and_something_else_agrees():
    peers, names = ReachablePeers(), ["crashed-serf", "no-pings", "failed", "cut-off"]
    addresses = [NETWORK.cidr[n] for n in range(1, 5)]
    peers.update(set(names) - {"cut-off"})
    peers.gossip_failed = {"crashed-serf", "failed"}
    liveness = Liveness(peers)
    liveness.follow(zip(addresses, names, strict=True))
    for _ in range(11):
        assert liveness.dead() == set()
        liveness.ask(lambda to, size: to == addresses[0] and liveness.heard(to, size))
    assert liveness.dead() == {"failed", "cut-off"}
    liveness.heard(addresses[2], 64)
    assert liveness.dead() == {"cut-off"}


def test_the_cause_of_a_refused_certificate_comes_first():
    error = "HTTP 429 urn:ietf:params:acme:error:rateLimited - too many certificates"
    assert acme.explain(error) == "the CA refused: rateLimited - too many certificates"
    assert acme.explain("something new") == "something new"
