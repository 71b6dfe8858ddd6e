"""What status and `plan` say of the way in which instances are replaced."""

import json

import pytest

from tests.support.team import manifest
from tests.support.waiting import eventually

RUN = {"cluster": "mesh", "command": ["/bin/sleep", "1000"], "drainTime": "1s"}
EDITED = RUN | {"command": ["/bin/sleep", "2000"]}


def plan(team, tmp_path, spec):
    file = tmp_path / "next.json"
    file.write_text(json.dumps(manifest("NodeService", "db", spec)))
    return team.cli("plan", file).stdout


@pytest.mark.parametrize(
    ("data", "way", "why", "warns"),
    [
        ("", "RollingUpdate (NoDataSeen)", "none was seen to write to a host's files", False),
        ("/srv/db/wal\x1b", "Recreate (HoldsData)", "it writes to /srv/db/wal on a", True),
        (None, "RollingUpdate (AgentTooOld)", "upgrade that agent, or set spec.strategy", True),
    ],
)
def test_status_and_plan_say_which_way_is_taken_and_why(team, tmp_path, data, way, why, warns):
    a, _ = team.simulated_mesh("ab")
    a.data = lambda workload: data
    team.create("NodeService", "db", RUN)
    assert why in team.wait_service("db")["strategy"]["message"]
    assert way in team.cli("status").stdout
    said = plan(team, tmp_path, EDITED)
    assert (why in said, "WARNING" in said) == (True, warns), said
    said = plan(team, tmp_path, RUN | {"placement": {"nodes": ["b"]}})
    assert ("WARNING a: the service db stops and moves WITHOUT" in said) == bool(data), said


def test_an_older_agent_is_never_given_two_instances_of_a_service_that_says_recreate(
    team, tmp_path
):
    (a,) = team.simulated_mesh("a")
    a.data, held = lambda workload: None, []
    a.tamper = lambda answer: held.append(set(a.workloads)) or answer
    team.create("NodeService", "db", RUN)
    (old,) = team.wait_service("db")["instances"]
    team.edit_service("db", strategy="Recreate")
    assert team.wait_service("db")["instances"] == [old]
    assert "stops before the new one starts, as spec.strategy says" in plan(
        team, tmp_path, EDITED | {"strategy": "Recreate"}
    )
    team.edit_service("db", **EDITED)
    eventually(lambda: "on a it is stopping" in team.wait_service("db", "RollingOut")["message"])
    (new,) = team.wait_service("db")["instances"]
    assert held[-2:] == [set(), {new["id"]}]
    assert max(map(len, held)) == 1
