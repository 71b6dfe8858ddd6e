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


def test_a_host_is_dead_only_if_it_ignores_pings_for_long_after_it_was_given_up():
    peers, names = ReachablePeers(), ["slow-serf", "no-pings", "failed", "cut-off"]
    addresses = {name: NETWORK.cidr[n] for n, name in enumerate(names, 1)}
    liveness = Liveness(peers)
    liveness.hosts = {address: name for name, address in addresses.items()}

    def dead_after(rounds):
        for _ in range(rounds):
            liveness.ask(lambda to, size: to == addresses["slow-serf"] and liveness.heard(to, size))
        return liveness.dead()

    liveness.ask(lambda to, _: pytest.fail(f"{to} is pinged with no cause"))
    assert dead_after(100) == set()
    peers.update_gossip({"slow-serf", "no-pings", "failed"})
    peers.update_lost({"cut-off"})
    assert dead_after(16) == set()
    peers.update_gossip({"slow-serf", "failed"})
    assert dead_after(1) == {"failed", "cut-off"}
    peers.update_gossip({"slow-serf", "no-pings", "failed"})
    assert dead_after(16) == {"failed", "cut-off"}
    liveness.heard(addresses["failed"], 64)
    assert liveness.dead() == {"cut-off"}


def test_the_cause_of_a_refused_certificate_comes_first():
    error = "HTTP 429 urn:ietf:params:acme:error:rateLimited - too many certificates"
    assert acme.explain(error) == "the CA refused: rateLimited - too many certificates"
    assert acme.explain("something new") == "something new"
