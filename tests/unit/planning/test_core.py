"""Backoff, phases, selectors, endpoints and revisions, from tables."""

from datetime import timedelta
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh import mergepatch
from nodemesh.api.cluster import NodeClusterSpec, Retry
from nodemesh.api.selector import Selector
from nodemesh.planning.core.attempts import backoff
from nodemesh.planning.core.blueprint import Sources, draw
from nodemesh.planning.core.desired import MAX_REVISION_GAP, Desired, next_position
from nodemesh.planning.core.membership import parse_endpoint
from nodemesh.planning.core.records import ClusterRecord, Membership, Traits
from nodemesh.planning.core.selectors import select
from nodemesh.planning.status.cluster import Standing, cluster_phase
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import Endpoint, Mesh
from nodemesh.protocol.messages import Position
from tests.support.simulated import new_public_key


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


def fleet(size):
    return {
        f"n{n}": Membership(
            *("mesh", "id", "mesh0", IPv4Address("10.240.0.1") + n),
            *(IPv4Network((int(IPv4Address("10.208.0.0")) + 256 * n, 24)), Traits("worker")),
            public_key=new_public_key(),
            addresses=("192.0.2.1",),
        )
        for n in range(size)
    }


RULE = {"name": "r", "from": {"roles": ["worker"]}, "to": {"roles": ["worker"]}}
SPEC = NodeClusterSpec.model_validate({"firewall": {"rules": [RULE]}})
FLEET = fleet(6)


def desired(members):
    mesh = draw(Sources("c", SPEC, "id", "key", members)).blueprint
    return Desired(next_position(ClusterRecord("id"), mesh, []), mesh)


subsets = st.lists(st.sampled_from(sorted(FLEET)), unique=True)


@given(subsets, subsets)
def test_a_delta_leads_to_the_new_mesh_and_order_changes_nothing(first, second):
    old, new = (desired({name: FLEET[name] for name in names}) for names in (first, second))
    node = min(FLEET)
    patched = mergepatch.apply(
        mergepatch.apply({}, old.patch_from(None, node)), new.patch_from(old, node)
    )
    assert codec.from_document(patched, Mesh) == replace(new.mesh, private=new.private(node))
    assert (old.position == new.position) == (set(first) == set(second))


def test_one_more_peer_is_a_small_delta_in_a_large_mesh():
    members = fleet(1000)
    new = desired(members)
    del members["n500"]
    assert len(codec.encode(new.patch_from(desired(members), "n1"))) < 400


@pytest.mark.parametrize(
    ("held", "revision"),
    [
        (Position("id", 4, "older"), 5),
        (Position("id", 5, "different"), 6),
        (Position("id", 9, "forgotten"), 10),
        (Position("another", 9, "x"), 5),
        (Position("id", 6 + MAX_REVISION_GAP, "absurd"), 5),
    ],
)
def test_what_a_host_holds_raises_the_revision_only_past_a_forgotten_one(held, revision):
    current = desired(FLEET)
    record = ClusterRecord("id", 5, current.position.digest)
    assert next_position(record, current.blueprint, [held]).revision == revision
