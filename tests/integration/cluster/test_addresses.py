"""Addresses never move, and a node that cannot have one fails alone."""

import pytest


def test_addresses_survive_joins_leaves_and_an_operator_restart(team, control):
    _, n, _ = team.simulated_mesh("mno")
    before = {name: team.node(name)["address"] for name in "mno"}
    n.disconnect()
    team.delete("nodes", "n")
    control.restart_operator()
    team.add_node("a")
    assert team.wait_node("a", "Pending")["address"] == "10.240.0.4"
    assert [team.node(name)["address"] for name in "mo"] == [before["m"], before["o"]]


@pytest.mark.parametrize(
    ("pin", "error"),
    [
        ("10.240.0.1", "belongs to a"),
        ("10.9.0.1", "not a host address in 10.240.0.0/16"),
        ("10.240.255.255", "not a host address"),
    ],
)
def test_a_bad_pin_fails_the_newcomer_alone(team, pin, error):
    (a,) = team.simulated_mesh("a")
    team.agent("b").connect()
    team.add_node("b", address=pin)
    assert error in team.wait_node("b", "Error", Stalled="True", address=None)["error"]
    team.wait_cluster("Degraded")
    assert a.commands() == []

    team.edit_node("b", address="10.240.7.7")
    team.wait_node("b", "Converged", address="10.240.7.7")


def test_editing_the_pin_of_a_member_moves_nothing(team):
    a, _ = team.simulated_mesh("ab")
    address = team.node("b")["address"]
    team.edit_node("b", address="10.240.7.7")
    assert "never move" in team.wait_node("b", "Error", Stalled="True", address=address)["error"]
    assert a.commands() == []
    team.edit_node("b", address=None)
    team.wait_active(2)


def test_a_full_range_fails_the_newcomer_until_an_owed_address_is_the_last(team):
    _, b = team.simulated_mesh("ab", network={"cidr": "10.240.0.0/30"})
    address = team.node("b")["address"]
    team.add_node("c")
    assert "no address is left in 10.240.0.0/30" in team.wait_node("c", "Error")["error"]
    team.wait_cluster("Degraded")

    b.disconnect()
    team.edit_node("b", cluster=None)
    team.wait_node("c", "Pending", address=address)
