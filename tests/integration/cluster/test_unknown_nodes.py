"""Selectors that name a node which is not there."""

import json

from tests.support.team import manifest
from tests.support.waiting import eventually

RUN = {"command": ["/bin/sleep", "1000"], "drainTime": "1s"}
TYPO = {"nodes": ["bb"]}


def plan(team, tmp_path, kind, name, **spec):
    file = tmp_path / "next.json"
    file.write_text(json.dumps(manifest(kind, name, {"cluster": "mesh", **spec})))
    done = team.cli("plan", file)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_misspelt_placement_stops_nothing_and_is_named(team, tmp_path):
    team.simulated_mesh("ab")
    team.add_service("web", **RUN, replicas=2)
    before = team.wait_service("web")["instances"]

    said = plan(team, tmp_path, "NodeService", "web", **RUN, replicas=2, placement=TYPO)
    assert "WARNING NodeService web: spec.placement.nodes: there is no Node bb" in said
    assert "stops" not in said
    said = plan(team, tmp_path, "NodeService", "web", **RUN, replicas=0)
    assert "WARNING a, b: the service web stops, and no instance of it is left" in said
    assert "WARNING" not in plan(team, tmp_path, "NodeService", "web", **RUN, replicas=1)

    team.edit_service("web", placement=TYPO)
    status = team.wait_service("web", "UnknownReference")
    assert status["instances"] == before
    assert status["message"].endswith("no Node bb in this cluster; meanwhile it stays on a, b")

    team.edit_service("web", placement={"nodes": None, "matchLabels": {"disk": "sdd"}})
    assert team.wait_service("web", "TooFewNodes")["instances"] == before


def test_a_misspelt_external_service_keeps_its_name(team):
    team.simulated_mesh("ab")
    team.add_service("db", external={"nodes": ["b"]}, ports=[{"name": "sql", "port": 5432}])
    before = team.wait_service("db")["instances"]
    team.edit_service("db", external=TYPO)
    assert team.wait_service("db", "UnknownReference")["instances"] == before


def test_a_node_that_is_still_to_join_is_named_and_holds_nothing_up(team):
    both = {"nodes": ["a", "b"]}
    team.simulated_mesh("a", firewall={"rules": [{"name": "r", "from": both, "to": both}]})
    team.add_service("web", **RUN, placement=both)
    job = {"cluster": "mesh", "selector": both, "revision": "1", "apply": ["/bin/true"]}
    team.create("HostDeployment", "patch", job)
    objects = [("nodeclusters", "mesh"), ("nodeservices", "web"), ("hostdeployments", "patch")]

    def complaints():
        found = (team.condition(*which, "ReferencesResolved") for which in objects)
        return [c["message"] for c in found if c and c["status"] == "False"]

    eventually(lambda: ["there is no Node b " in line for line in complaints()] == [True] * 3)
    team.wait_service("web")
    team.settle()
    team.add_node("b")
    eventually(lambda: complaints() == [])
