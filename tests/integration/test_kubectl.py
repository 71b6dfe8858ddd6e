"""What a user sees and may do with kubectl."""

import json

import pytest

from tests.support.manifests import REFUSED
from tests.support.team import manifest
from tests.support.waiting import eventually


def test_an_invalid_manifest_is_refused_with_the_fields_name(team, tmp_path):
    for number, (kind, spec, _) in enumerate(REFUSED):
        (tmp_path / f"{number}.json").write_text(json.dumps(manifest(kind, f"x{number}", spec)))
    done = team.kubectl("create", "-f", tmp_path, check=False)
    assert done.stdout == ""
    answers = done.stderr.split("Error from server")
    for number, (_, spec, field) in enumerate(REFUSED):
        (answer,) = (answer for answer in answers if f"/{number}.json" in answer)
        assert field in answer.partition("is invalid")[2], spec


@pytest.mark.parametrize(
    "change", [{"cidr": "10.9.0.0/16"}, {"workloadCIDR": "10.16.0.0/12"}, {"interface": "wg9"}]
)
def test_the_ranges_and_the_interface_are_immutable(team, change):
    team.add_cluster()
    with pytest.raises(AssertionError, match=f"spec.network.{next(iter(change))}.*is immutable"):
        team.edit_cluster(network=change)


def test_defaults_are_filled_in_and_an_untouched_object_is_not_healthy(team):
    created = team.add_cluster()
    assert created["status"] == {"observedGeneration": -1}
    assert created["spec"]["network"] == {
        "cidr": "10.240.0.0/16",
        "workloadCIDR": "10.208.0.0/12",
        "interface": "mesh0",
        "port": 51820,
    }
    assert created["spec"]["retry"] == {"initial": "1m", "max": "30m"}
    assert (created["spec"]["driftInterval"], created["spec"]["deletionPolicy"]) == ("5m", "Leave")


def test_get_shows_phases_counts_and_errors(team):
    _, b = team.simulated_mesh("ab")
    b.failing = {"firewall": "nft is unwell"}
    applied = str(team.cluster()["desiredRevision"])
    team.open_port(22)
    revision = str(team.wait_cluster("Degraded")["desiredRevision"])

    header, row = map(str.split, team.kubectl("get", "nodeclusters").stdout.splitlines())
    assert header[:5] == ["NAME", "PHASE", "CONVERGED", "REVISION", "READY"]
    assert row[:5] == ["mesh", "Degraded", "1/2", revision, "False"]
    header, _, row = map(str.split, team.kubectl("get", "meshnodes").stdout.splitlines())
    assert header == [
        "NAME",
        "CLUSTER",
        "PHASE",
        "REACHABLE",
        "ADDRESS",
        "REVISION",
        "AGE",
        "ERROR",
    ]
    assert row[:6] == ["b", "mesh", "Error", "True", team.node("b")["address"], applied]
    assert row[7:] == ["firewall:", "nft", "is", "unwell"]
    assert len(team.kubectl("get", "nodemesh", "-o", "name").stdout.split()) == 3


def test_the_operator_writes_only_status_and_finalizers(team):
    team.simulated_mesh("a")
    for name in ("mesh", "a"):
        first, *_, last = team.history(name)
        assert last["spec"] == first["spec"]
        assert last["metadata"]["generation"] == 1
        assert not {"annotations", "labels"} & last["metadata"].keys()
        unwritten = [o for o in team.history(name) if o["status"]["observedGeneration"] == -1]
        assert [o["metadata"].get("finalizers") for o in unwritten] == [None, ["nodemesh.io/leave"]]


def grant(team, user, role):
    team.kubectl("create", "rolebinding", user, f"--clusterrole={role}", f"--user={user}")
    allowed = ["auth", "can-i", "list", "meshnodes", f"--as={user}"]
    eventually(lambda: team.kubectl(*allowed, check=False).returncode == 0)


def test_viewers_and_other_teams_can_change_nothing(teams):
    ours, theirs = teams(), teams()
    a, b = ours.simulated_mesh("ab")
    grant(ours, "viewer", "view")
    grant(ours, "editor", "edit")
    grant(theirs, "outsider", "admin")
    forget = manifest("NodeRequest", "forget", {"action": "Forget", "target": "b"})
    attempts = [
        (["annotate", "nodecluster", "mesh", "nodemesh.io/reconcile-requested-at=now"], None),
        (["annotate", "meshnode", "a", "nodemesh.io/reconcile-requested-at=now"], None),
        (["patch", "meshnode", "b", "--type=merge", "-p", '{"spec": {"cluster": null}}'], None),
        (["delete", "meshnode", "b"], None),
        (["create", "-f-"], json.dumps(manifest("Node", "c", {"cluster": "mesh"}))),
        (["create", "-f-"], json.dumps(forget)),
    ]
    assert "Converged" in ours.kubectl("get", "meshnodes", "--as=viewer").stdout
    for user in ("viewer", "outsider"):
        for arguments, stdin in attempts:
            assert (
                "Forbidden"
                in ours.kubectl(*arguments, f"--as={user}", stdin=stdin, check=False).stderr
            )

    theirs.kubectl("create", "-f-", "--as=outsider", stdin=attempts[4][1])
    theirs.kubectl("create", "-f-", "--as=outsider", stdin=attempts[5][1])
    theirs.wait_node("c", "Unassigned")
    theirs.wait("noderequests", "forget", Stalled="True")
    assert a.commands() == b.commands() == []

    fake = ["patch", "meshnode", "a", "--subresource=status", "--type=merge", "-p", "{}"]
    assert "Forbidden" in ours.kubectl(*fake, "--as=editor", check=False).stderr
    ours.kubectl(*attempts[1][0], "--as=editor")
    eventually(a.commands)
