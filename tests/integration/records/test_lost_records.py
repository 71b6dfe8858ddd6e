"""Records that are lost or cannot be read, and writes that the API server refuses."""

import json

import pytest

from nodemesh.errors import NodemeshError
from tests.support.programs import web
from tests.support.records import (
    SYSTEM,
    content,
    lose,
    nothing_was_taken_from,
    overwrite,
    records,
    refusing,
    with_service,
)
from tests.support.waiting import eventually


def ready(team, plural, name, reason):
    """Wait for this reason, and return its message."""

    def check():
        condition = team.condition(plural, name, "Ready")
        assert condition and condition["reason"] == reason, condition  # noqa: PT018
        return condition["message"]

    return eventually(check)


def test_lost_records_are_rebuilt_and_unreadable_ones_stop_only_their_object(teams, control):
    lost, damaged, newer = teams(), teams(), teams()
    everyone = {team: with_service(team) for team in (lost, damaged, newer)}
    token = lost.token("spare")
    lost.stranger("spare").enroll(token)
    lost.add_node("spare", cluster=None)
    lost.wait_node("spare", "Unassigned")
    mesh_id, stored = lost.node("a")["meshID"], records(damaged)

    control.stop_operator()
    lose(lost, *records(lost).values())
    overwrite(damaged, stored["node", "b"], "{")
    invalid = json.loads(content(stored["service", "web"]))
    next(iter(invalid["record"]["versions"].values()))["replicas"] = -1
    overwrite(damaged, stored["service", "web"], json.dumps(invalid))
    cluster = records(newer)["cluster", "mesh"]
    overwrite(newer, cluster, json.dumps(json.loads(content(cluster)) | {"version": 2}))
    control.restart_operator(repair_interval="1s")

    lost.open_port(22)
    lost.settle()
    lost.wait_service("web")
    assert lost.node("a")["meshID"] == mesh_id
    rebuilt = {("cluster", "mesh"), ("service", "web"), *(("node", n) for n in ("a", "b", "spare"))}
    eventually(lambda: records(lost).keys() == rebuilt)
    with pytest.raises(NodemeshError, match="already used"):
        lost.stranger("spare").enroll(token)

    assert "delete it" in ready(damaged, "nodes", "b", "RecordUnreadable")
    assert "spec.replicas" in ready(damaged, "nodeservices", "web", "RecordUnreadable")
    damaged.agent("c").connect()
    damaged.add_node("c")
    assert damaged.wait_node("c", "Converged")["address"] != damaged.node("b")["address"]
    eventually(lambda: everyone[damaged][0].peers == ["b", "c"])
    assert content(records(damaged)["node", "b"]) == "{"
    assert "run the newer nodemesh" in ready(newer, "nodeclusters", "mesh", "RecordUnreadable")

    overwrite(newer, cluster, content(cluster))
    overwrite(damaged, stored["service", "web"], content(stored["service", "web"]))
    lose(damaged, stored["node", "b"])
    # While the operator runs, it writes from memory whatever is lost.
    lose(lost, *records(lost).values())
    lost.kube.call("DELETE", "secrets", SYSTEM, f"keyring.{mesh_id}")
    eventually(lambda: records(lost).keys() >= rebuilt)
    eventually(lambda: lost.kube.call("GET", "secrets", SYSTEM, f"keyring.{mesh_id}"))
    for team, agents in everyone.items():
        team.settle()
        team.wait_service("web")
        assert nothing_was_taken_from(agents)


def test_a_refused_write_shows_in_the_status_of_its_own_object_and_holds_up_no_other(team):
    a, *_ = team.simulated_mesh(["a", "b", "undeletable", "held"])
    team.agent("unrecorded").connect()
    refused = (
        f"request.name.startsWith('node.{team.namespace}.un')"
        " || request.name in ['unfinalized', 'held', 'mesh-state', 'other']"
    )
    with refusing(team, refused):
        for name in ("unrecorded", "unfinalized", "unenrolled", "c"):
            team.add_node(name, cluster=None if name == "unenrolled" else "mesh")
        team.add_cluster("other")
        team.add_service("other", **web())
        for name in ("undeletable", "held"):
            team.kube.call("DELETE", "nodes", team.namespace, name)
        with pytest.raises(NodemeshError):
            team.agent("unenrolled")
        team.agent("c").connect()
        team.wait_node("c", "Converged")
        eventually(lambda: a.peers == ["b", "c", "undeletable"])
        for name in ("unrecorded", "unfinalized", "unenrolled", "undeletable", "held"):
            assert "the policy says no" in ready(team, "nodes", name, "WriteRefused")
        for plural in ("nodeclusters", "nodeservices"):
            assert "the policy says no" in ready(team, plural, "other", "WriteRefused")
        team.wait("nodeclusters", "mesh", StatePublished="False", AccessRevoked="False")
        still = team.condition("nodeclusters", "mesh", "AccessRevoked")["message"]
        assert "the node undeletable on a, b, c" in still

    for name in ("unfinalized", "unenrolled", "undeletable", "held"):
        team.delete("nodes", name)
    team.wait_active(4)
    team.wait("nodeclusters", "mesh", StatePublished=None, AccessRevoked=None)
    ready(team, "nodeclusters", "other", "NoNodes")
