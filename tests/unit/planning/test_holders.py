"""Whose certificates are revoked, and for how long."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import Node, NodeStatus
from nodemesh.planning import recovery
from nodemesh.planning.core.holders import MAX_REVOKED, Holders, after_issue, holder_of
from nodemesh.planning.core.membership import plan_roster
from nodemesh.planning.core.records import (
    ClusterRecord,
    HolderRecord,
    NodeRecord,
    RevocationProgress,
)
from nodemesh.planning.network.revoked_certificates import decide, to_record
from nodemesh.planning.status.node import NodeFacts, describe_node
from nodemesh.protocol.messages import Hello
from tests.support.planning import fleet

NOW = datetime(2030, 1, 1, tzinfo=UTC)
NODE = Node.read({"metadata": {"name": "n0", "generation": 1}, "spec": {"cluster": "mesh"}})
HOURS = st.integers(1, 3000).map(lambda hours: timedelta(hours=hours))


@given(st.lists(st.tuples(HOURS, HOURS), min_size=1))
def test_a_record_outlasts_every_certificate_of_its_holder(issues):
    record, now, ends = HolderRecord(), NOW, []
    for pause, lifetime in issues:
        now += pause
        record = after_issue(record, "workloads", now, lifetime)
        ends.append(now + lifetime)
    assert record.expires >= max(ends)


def test_a_full_list_leaves_out_those_that_expire_first():
    former = {
        f"{n:024x}": HolderRecord(authorities=("workloads",), expires=NOW - timedelta(seconds=n))
        for n in range(MAX_REVOKED + 3)
    }
    holders = Holders(former=former)
    assert holders.revoked("workloads").holders == tuple(former)[:MAX_REVOKED]
    assert holders.unlisted == 3
    assert holders.revoked("quorum-peers").holders == ()


def plan(progress, members, applied):
    current = {name: holder_of(name, member, "key") for name, member in members.items()}
    hosts = dict.fromkeys(members, NodeStatus(applied_revision=applied))
    return to_record(progress, decide(progress, Holders(current), members, hosts), revision=7)


def test_unnamed_certificates_are_refused_only_after_a_removal_and_every_renewal():
    older = fleet(3)
    upgraded = plan(RevocationProgress(), older, applied=6)
    newcomer = {"new": replace(older["n0"], joined=7)}
    assert not plan(plan(upgraded, older | newcomer, 7), older, 7).unnamed_refused

    del older["n2"]
    waiting = plan(upgraded, older, applied=6)
    assert not waiting.unnamed_refused
    assert plan(waiting, older, applied=7).unnamed_refused


@pytest.mark.parametrize("connected_before", [False, True])
def test_a_hello_neither_counts_as_a_removal_nor_makes_a_new_holder(connected_before):
    members = fleet(2)
    host = members["n0"]
    hello = Hello(1, "n0", "0.1.0", "run", {}, host.public_key, "192.0.2.1")
    if not connected_before:  # Release 0.1 admitted its Node, and the host comes only now.
        members["n0"] = replace(host, public_key=None, addresses=())
    upgraded = plan(RevocationProgress(), {n: m for n, m in members.items() if m.addresses}, 7)

    records = {name: NodeRecord("key", membership=member) for name, member in members.items()}
    cluster, spec = ClusterRecord("id", 7), NodeClusterSpec()
    roster = plan_roster("mesh", cluster, spec, {"n0": NODE}, records, {"n0": hello})
    assert roster.members["n0"].addresses
    assert not plan(upgraded, roster.members, 7).older_removed


@pytest.mark.parametrize("joined", [0, 7])
@pytest.mark.parametrize("place", ["membership", "leave"])
def test_a_record_that_is_rebuilt_from_the_status_names_the_same_holder(place, joined):
    """A voter that is leaving still needs its certificates."""
    member = replace(fleet(1)["n0"], joined=joined)
    record = NodeRecord("key", token_id="token", **{place: member})
    status = describe_node(NodeFacts(NODE, record, None, NodeStatus(), reachable=False), NOW)
    meshes = [recovery.KnownMesh("mesh", "id", NodeClusterSpec())]
    rebuilt = recovery.node_record(NODE.but(status=status), meshes)
    holder = holder_of("n0", getattr(rebuilt, place), rebuilt.identity)
    assert holder == holder_of("n0", member, "key")
