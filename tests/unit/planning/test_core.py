"""Backoff, phases, selectors, endpoints and revisions, from tables."""

from datetime import UTC, datetime, timedelta

import pytest

from nodemesh.api.cluster import NodeCluster, NodeClusterSpec, NodeClusterStatus, Retry
from nodemesh.api.quorum import QuorumStatus
from nodemesh.api.selector import Selector
from nodemesh.planning.core.desired import MAX_REVISION_GAP, Desired, Plan, next_position
from nodemesh.planning.core.membership import parse_endpoint
from nodemesh.planning.core.records import ClusterRecord, Traits
from nodemesh.planning.core.selectors import select
from nodemesh.planning.node.attempts import backoff
from nodemesh.planning.quorum.plan import QuorumPlan
from nodemesh.planning.status.cluster import Standing, cluster_phase, describe_cluster
from nodemesh.planning.status.conditions import Finding, stamp
from nodemesh.protocol.mesh import Endpoint
from nodemesh.protocol.messages import Position


def test_waits_double_up_to_the_longest_and_stay_there():
    waits = [backoff(Retry(), attempts) for attempts in (1, 2, 3, 4, 5, 6, 7, 1_000_000)]
    assert [wait / timedelta(minutes=1) for wait in waits] == [1, 2, 4, 8, 16, 30, 30, 30]


@pytest.mark.parametrize(
    ("standings", "phase"),
    [
        ("", "Pending"),
        ("WAITING", "Pending"),
        ("CONVERGED", "Active"),
        ("CONVERGED WAITING", "Degraded"),
        ("CONVERGED FAILED", "Degraded"),
        ("FAILED", "Error"),
        ("FAILED WAITING", "Error"),
        ("APPLYING FAILED CONVERGED", "Reconciling"),
    ],
)
def test_cluster_phases(standings, phase):
    assert cluster_phase({Standing[name] for name in standings.split()}) == phase


NODES = {
    "a": Traits("control-plane", {"zone": "eu", "disk": "ssd"}),
    "b": Traits("worker", {"zone": "eu"}),
    "c": Traits("worker"),
}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        ({"all": True}, "abc"),
        ({"nodes": ["c", "a", "unknown"]}, "ac"),
        ({"roles": ["worker", "control-plane"]}, "abc"),
        ({"matchLabels": {"zone": "eu", "disk": "ssd"}}, "a"),
        ({"matchLabels": {"zone": ""}}, ""),
        ({"roles": ["worker"], "matchLabels": {"zone": "eu"}}, "b"),
        ({"all": True, "roles": ["worker"]}, "bc"),
    ],
)
def test_entries_are_alternatives_and_keys_must_all_hold(selector, selected):
    assert select(Selector.model_validate(selector), NODES) == list(selected)


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("vpn.example.test", Endpoint("vpn.example.test")),
        ("192.0.2.1:4500", Endpoint("192.0.2.1", 4500)),
        ("2001:db8::1", Endpoint("2001:db8::1")),
        ("[2001:db8::1]", Endpoint("2001:db8::1")),
        ("[2001:db8::1]:4500", Endpoint("2001:db8::1", 4500)),
    ],
)
def test_endpoints(text, endpoint):
    assert parse_endpoint(text) == endpoint


@pytest.mark.parametrize(
    ("held", "revision"),
    [
        (Position("id", 4, "older"), 5),
        (Position("id", 5, "its own view"), 5),
        (Position("id", 9, "forgotten"), 10),
        (Position("another", 9, "x"), 5),
        (Position("id", 6 + MAX_REVISION_GAP, "absurd"), 5),
    ],
)
def test_what_a_host_holds_raises_the_revision_only_past_a_forgotten_one(held, revision):
    assert next_position(ClusterRecord("id", 5, "digest"), "digest", [held]).revision == revision


@pytest.mark.parametrize("holds", [True, False, None])
def test_the_quorums_condition_stays_as_it_was_while_its_leader_reconnects(holds):
    now, spec = datetime.now(UTC), NodeClusterSpec()
    cluster = NodeCluster(metadata={"name": "mesh"}, spec=spec)
    status = NodeClusterStatus(quorum=QuorumStatus(leader="a"))
    last = stamp(status, cluster, [Finding("QuorumReady", holds, "R", "m")], now)
    cluster = cluster.but(status=last)
    desired, unheard = Desired(Position("id", 1, "d"), None), QuorumPlan(QuorumStatus(), [])
    plan = Plan(spec, False, desired, None, {}, {}, quorum=unheard)
    described = describe_cluster(cluster, plan, {}, {}, {"a"}, {"a"}, {}, now)
    assert described.condition("QuorumReady") == last.conditions[0]
