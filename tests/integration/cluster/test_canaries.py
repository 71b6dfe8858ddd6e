"""A failed canary is tried again on request."""

from tests.support.waiting import eventually


def test_a_reconcile_request_tries_a_failed_canary_again(team):
    a, b = team.simulated_mesh("ab", rollout={"canaries": 1, "soak": "15s"})
    a.failing = {"firewall": "nft failed: no memory"}
    team.open_port(22)
    team.wait("nodeclusters", "mesh", Stalled="True")
    assert "nodemesh reconcile" in team.condition("nodeclusters", "mesh", "Stalled")["message"]
    assert b.commands() == []

    a.failing = {}
    assert "on trial again" in team.cli("reconcile").stderr
    eventually(lambda: "rules" in a.document["firewall"])
    team.wait_cluster("Active", Reconciling="True", Stalled=None)
    assert "rules" not in b.document["firewall"]

    # A change that leaves the canary's view as it was also gets through its trial.
    rule = {"name": "db", "from": {"all": True}, "to": {"nodes": ["b"]}}
    team.edit_cluster(firewall={"rules": [rule]})
    team.wait_cluster("Active", Ready="True")
    assert list(b.document["firewall"]["rules"]) == ["db"]
