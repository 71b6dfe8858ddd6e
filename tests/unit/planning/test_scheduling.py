"""Placement and rollouts, as pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.planning.network import discovery
from nodemesh.protocol.report import Liveness
from tests.support.town import Town


def test_services_spread_and_a_new_node_moves_nothing():
    town = Town("bcd")
    town.want(replicas=2)
    town.want("worker")
    assert (town.settle(), town.settle("worker")) == ("bc", "d")
    before = dict(town.records)
    town.add("a")
    town.settle()
    assert town.records == before


def test_only_willing_nodes_get_instances_and_a_node_can_ask_for_one():
    town = Town("a")
    town.add("b", permissions=())
    town.add("c", maintenance=True)
    town.add("d", services=("web",))
    town.add("e")
    town.want(replicas=9, placement={"nodes": ["a", "b", "c"]})
    assert town.settle() == "ad"
    town.want(replicas=0)
    assert town.settle() == ""


def test_an_instance_moves_only_past_the_grace_period_and_only_if_it_can():
    town = Town("ab")
    town.want(replicas=2, reschedule_after="1h")
    town.settle()
    town.offline["a"] = town.now
    town.step(7200)
    assert town.settle() == "ab"
    town.offline["a"] = town.now
    town.add("c")
    assert town.settle() == "ab"
    town.step(3600)
    assert town.settle() == "bc"
    del town.offline["a"]
    assert town.settle() == "bc"


@pytest.mark.parametrize(
    ("placement", "homes"),
    [
        ({"nodes": ["typo"]}, "ab"),
        ({"nodes": ["c", "typo"]}, "ac"),
        ({"matchLabels": {"no": "such"}}, "ab"),
        ({"roles": ["control-plane"]}, "ab"),
    ],
)
def test_an_instance_with_nowhere_to_go_stays_until_it_is_scaled_down(placement, homes):
    town = Town("abc")
    town.want(replicas=2)
    town.settle()
    town.want(replicas=2, placement=placement)
    assert town.settle() == homes
    town.want(replicas=1, placement=placement)
    assert len(town.settle()) == 1
    town.want(replicas=0, placement=placement)
    assert town.settle() == ""


def test_maintenance_empties_a_node_but_never_stops_the_last_instance():
    town = Town("ab")
    town.want(replicas=2)
    town.settle()
    town.add("b", maintenance=True)
    assert town.settle() == "a"
    town.add("a", maintenance=True)
    assert town.settle() == "a"
    town.add("c")
    assert town.settle() == "c"


@given(
    st.integers(1, 3),
    st.lists(
        st.tuples(
            st.sampled_from(["good", "other", "bad"]),
            st.lists(st.sampled_from("abcdxy"), min_size=1, max_size=3, unique=True),
            st.integers(0, 6),
        ),
        max_size=6,
    ),
)
def test_no_sequence_of_placements_lowers_the_number_that_serve(replicas, edits):
    town = Town("abcd")
    town.want(replicas=replicas)
    town.settle()
    for command, nodes, steps in edits:
        town.want(command=command, replicas=replicas, placement={"nodes": nodes})
        for _ in range(steps):
            town.step()
            assert town.serving() >= replicas


@given(
    st.integers(1, 4),
    st.lists(
        st.tuples(st.sampled_from(["one", "two", "good", "bad"]), st.integers(0, 9)), max_size=6
    ),
)
def test_no_sequence_of_versions_lowers_the_number_that_serve(replicas, edits):
    town = Town("abcde")
    town.want(replicas=replicas)
    homes = town.settle()
    for command, steps in [*edits, ("last", 40)]:
        town.want(command=command, replicas=replicas)
        for _ in range(steps):
            town.step()
            instances = town.records["web"].instances.values()
            assert town.serving() >= replicas
            assert len({placed.address for placed in instances}) == len(instances) <= replicas + 1
    assert town.settle() == homes
    assert len(town.records["web"].versions) == 1


@pytest.mark.parametrize(
    ("protocol", "state", "seen", "expected", "converged"),
    [
        (1, "joining", 1, 1, True),
        (1, "joining", 1, 2, False),
        (1, "joining", 0, 0, True),
        (1, "inactive", 3, 1, False),
        (2, "converged", 3, 1, False),
        (1, "converged", None, 5, True),
        (1, "joining", None, 0, False),
    ],
)
def test_when_discovery_has_converged(protocol, state, seen, expected, converged):
    assert discovery.converged(protocol, state, seen, expected) is converged


@pytest.mark.parametrize(
    ("mine", "theirs", "doubts"), [(1, 0, []), (0, 0, ["b"]), (1, 1, ["b"]), (0, None, [])]
)
def test_whom_a_missing_link_counts_against(mine, theirs, doubts):
    peer = None if theirs is None else Liveness(1, "joining", theirs)
    assert discovery.doubts(Liveness(1, "joining", mine, ("b",)), lambda _: peer) == doubts
