"""Address allocation."""

from ipaddress import IPv4Address

from hypothesis import given
from hypothesis import strategies as st

from nodemesh.api.cluster import Network
from nodemesh.planning.core.addresses import Allocation, allocate
from nodemesh.planning.core.records import Membership, Traits

NETWORK = Network(cidr="10.0.0.0/29", workload_cidr="10.1.0.0/21")
pins = st.none() | st.integers(0, 9).map(lambda last: IPv4Address(f"10.0.0.{last}"))
names = st.sampled_from("abcdefghi")
steps = st.lists(
    st.tuples(st.dictionaries(names, pins), st.sets(names), st.sets(names)), max_size=8
)


def member(given):
    return Membership("c", "id", "mesh0", given.address, given.workload_cidr, Traits("worker"))


@given(steps)
def test_no_history_of_joins_and_leaves_shares_or_wastes_an_address(history):
    members, leaving = {}, {}
    for joining, departing, returning in history:
        newcomers = {n: pin for n, pin in joining.items() if n not in members | leaving}
        results = allocate(NETWORK, members, leaving, newcomers, {})
        assert results == allocate(NETWORK, members, leaving, dict(reversed(newcomers.items())), {})
        placed = {name: member(r) for name, r in results.items() if isinstance(r, Allocation)}
        members |= placed

        held = {m.address for m in members.values()}
        owed = {m.address for m in leaving.values()}
        assert len(held) == len({m.workload_cidr for m in members.values()}) == len(members)
        assert held <= set(NETWORK.cidr.hosts())
        for name, pin in newcomers.items():
            if name not in placed:
                assert pin is not None or len(held) == 6
            elif pin is not None:
                assert placed[name].address == pin
            elif placed[name].address in owed:
                assert len(held | owed) == 6

        leaving |= {name: members.pop(name) for name in sorted(departing & members.keys())}
        leaving = {name: m for name, m in leaving.items() if name not in returning}


def test_a_pin_is_not_taken_by_a_neighbour_in_the_same_batch():
    results = allocate(NETWORK, {}, {}, {"a": None, "z": IPv4Address("10.0.0.1")}, {})
    assert [str(results[name].address) for name in "az"] == ["10.0.0.2", "10.0.0.1"]


def test_a_full_workload_range_is_named():
    narrow = Network(cidr="10.0.0.0/24", workload_cidr="10.1.0.0/24")
    field, message = allocate(narrow, {}, {}, {"a": None, "b": None}, {})["b"]
    assert (field, "no /24 is left in 10.1.0.0/24" in message) == ("spec.cluster", True)


@given(steps, st.sets(names))
def test_a_leaving_voter_shares_neither_its_address_nor_its_range(history, voters):
    network = Network(cidr="10.0.0.0/29", workload_cidr="10.1.0.0/22")
    members, leaving = {}, {}
    for joining, departing, gone in history:
        quorum = {n: m.address for n, m in (members | leaving).items() if n in voters}
        newcomers = {n: pin for n, pin in joining.items() if n not in members | leaving}
        results = allocate(network, members, leaving, newcomers, quorum)
        members |= {name: member(r) for name, r in results.items() if isinstance(r, Allocation)}

        peers = [*members.values(), *(m for name, m in leaving.items() if name in voters)]
        assert (
            len({m.address for m in peers}) == len({m.workload_cidr for m in peers}) == len(peers)
        )

        leaving |= {name: members.pop(name) for name in sorted(departing & members.keys())}
        leaving = {name: m for name, m in leaving.items() if name not in gone}


def test_the_last_range_stays_with_a_leaving_voter_but_not_with_a_leaving_worker():
    narrow = Network(cidr="10.0.0.0/24", workload_cidr="10.1.0.0/24")
    old = member(allocate(narrow, {}, {}, {"a": None}, {})["a"])
    assert (
        "no /24 is left"
        in allocate(narrow, {}, {"a": old}, {"b": None}, {"a": old.address})["b"][1]
    )
    assert allocate(narrow, {}, {"a": old}, {"b": None}, {})["b"].workload_cidr == old.workload_cidr


def test_an_address_that_etcd_still_lists_goes_to_no_other_node():
    listed = {"gone": IPv4Address("10.0.0.1")}
    assert str(allocate(NETWORK, {}, {}, {"new": None}, listed)["new"].address) == "10.0.0.2"
