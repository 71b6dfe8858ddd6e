"""The order in which the scheduler stops and starts instances that must not overlap."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.planning.services.strategy import choose
from nodemesh.planning.services.view import specs_of
from tests.support.fake_cluster import FakeCluster

# What the spec says, and what hosts report. None is the report of an older agent.
EXCLUSIVE = [(None, "/srv/db/wal"), ("Recreate", ""), ("Recreate", None)]


class SlowCluster(FakeCluster):
    """An instance takes 10 s to stop. An older agent does not report it meanwhile."""

    def __init__(self, names, data):
        super().__init__(names)
        self.data, self.running = data, {}

    def states(self, node):
        return {
            key: state
            for key, (its_node, state, stop) in self.running.items()
            if its_node == node and (stop is None or self.data is not None)
        }

    def step(self, seconds=5):
        super().step(seconds)
        told = {
            key: (node, state, None)
            for node in self.members
            for key, state in FakeCluster.states(self, node).items()
        }
        for key, (node, state, stop) in self.running.items():
            end = stop or self.now + timedelta(seconds=10)
            if key not in told and end > self.now:
                told[key] = (node, state, end)
        self.running = told


def database(names="ab", strategy=None, data="/srv/db/wal", **spec):
    cluster = SlowCluster(names, data)
    cluster.want(strategy=strategy, **spec)
    cluster.settle()
    return cluster


@given(
    st.sampled_from(EXCLUSIVE),
    st.lists(
        st.tuples(
            st.sampled_from(["one", "two", "bad"]),
            st.integers(0, 1),
            st.lists(st.sampled_from("abcx"), min_size=1, max_size=2, unique=True),
            st.integers(0, 12),
        ),
        max_size=6,
    ),
)
def test_no_sequence_of_edits_runs_two_copies_of_one_replica(kind, edits):
    strategy, data = kind
    cluster = database("abc", strategy, data)
    for command, replicas, nodes, steps in [*edits, ("last", 1, ["c"], 20)]:
        cluster.want(
            command=command, replicas=replicas, placement={"nodes": nodes}, strategy=strategy
        )
        for _ in range(steps):
            cluster.step()
            assert len(cluster.running) <= 1
    assert [node for node, _, _ in cluster.running.values()] == ["c"]
    assert cluster.serving() == 1


@pytest.mark.parametrize(("strategy", "data"), EXCLUSIVE)
@pytest.mark.parametrize(("command", "left"), [("two", 3), ("bad", 2)])
def test_replicas_are_replaced_in_place_one_at_a_time(strategy, data, command, left):
    cluster = database("bcd", strategy, data, replicas=3)
    cluster.add("a")
    cluster.want(command=command, replicas=3, strategy=strategy)
    for _ in range(40):
        cluster.step()
        nodes = [node for node, _, _ in cluster.running.values()]
        assert len(nodes) == len(set(nodes))
        assert cluster.serving() >= 2
    assert (cluster.settle(), cluster.serving()) == ("bcd", left)


@pytest.mark.parametrize(
    ("strategy", "data"), [("RollingUpdate", "/srv/x"), (None, ""), (None, None)]
)
def test_others_keep_serving_through_an_edit_and_a_move(strategy, data):
    cluster = database("ab", strategy, data)
    for edit in ({"command": "two"}, {"placement": {"nodes": ["b"]}}):
        cluster.want(strategy=strategy, **edit)
        for _ in range(20):
            cluster.step()
            assert cluster.serving() >= 1
    assert cluster.settle() == "b"


def test_a_successor_is_taken_to_have_data_until_it_is_healthy_without():
    def reason(**spec):
        cluster.want(**spec)
        cluster.settle()
        record = cluster.records["web"]
        return choose(specs_of(record)[record.version], record.instances.values()).reason

    cluster = database()
    assert reason(strategy="RollingUpdate") == "SpecifiedDespiteData"
    cluster.data = ""
    assert reason() == "HoldsData"
    assert reason(command="bad") == "HoldsData"
    assert reason(command="stateless") == "NoDataSeen"


def test_an_instance_with_data_stays_while_its_successor_cannot_start():
    cluster = database()
    before = cluster.running.keys()
    secret = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "k"}}}]
    for mistake in ({"placement": {"nodes": ["typo"]}, "command": "two"}, {"env": secret}):
        cluster.want(**mistake)
        cluster.settle()
        assert cluster.running.keys() == before


def test_a_service_that_is_scaled_up_again_returns_to_its_data():
    cluster = database("b")
    cluster.add("a")
    cluster.want(replicas=0)
    assert cluster.settle() == ""
    cluster.want()
    assert cluster.settle() == "b"


def test_a_move_that_fails_is_undone_when_the_node_with_the_data_may_be_used_again():
    cluster = database()
    cluster.add("a", maintenance=True)
    cluster.want(command="bad")
    assert cluster.settle() == "b"
    cluster.add("a")
    assert cluster.settle() == "a"


def test_a_successor_waits_for_an_unreachable_host_until_that_counts_as_lost():
    cluster = database(reschedule_after="1h")
    cluster.offline["a"] = cluster.now
    cluster.want(placement={"nodes": ["b"]}, reschedule_after="1h")
    cluster.settle()
    assert cluster.states("b") == {}
    cluster.step(3600)
    assert cluster.settle() == "b"
    assert cluster.states("b")
