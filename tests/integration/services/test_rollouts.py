"""Images, hooks, stops and kept volumes, through the API and through restarts of the operator."""

import json

from nodemesh.api.service import RESTART_ANNOTATION
from tests.support.model_agent import model_mesh
from tests.support.model_cluster import DATA
from tests.support.model_host import IMAGE, digest
from tests.support.team import manifest
from tests.support.waiting import eventually

DATABASE = {"cluster": "mesh", "image": IMAGE, "volumes": DATA, "drainTime": "1s"}


def test_a_database_through_a_release_a_deletion_and_the_end_of_its_cluster(
    team, control, gateway_url, tmp_path
):
    a, b = model_mesh(team, gateway_url, tmp_path, "ab")
    team.create("NodeService", "db", DATABASE | {"placement": {"nodes": ["b"]}})
    assert team.wait_service("db")["image"] == f"{IMAGE}@{digest(1)}"
    kept = [{"node": "b", "names": ["data"]}]
    assert team.wait_service("db")["volumes"] == kept
    assert "Recreate (KeptVolume)" in team.cli("status").stdout
    (made,) = eventually(lambda: team.events("db", "VolumeCreated"))
    assert made.startswith("on b, the volume db/data is made, empty")

    release = {"args": ["two"], "beforeRollout": {"args": ["fail"]}, "placement": None}
    file = tmp_path / "next.json"
    file.write_text(json.dumps(manifest("NodeService", "db", DATABASE | release)))
    assert "the beforeRollout of db runs once, on its volume" in team.cli("plan", file).stdout
    b.host.paused.add("hook")
    team.edit_service("db", **release)
    team.wait_service("db", "BeforeRolloutRunning")
    control.restart_operator()
    b.restart()
    b.host.paused.clear()
    assert "no such table" in team.wait_service("db", "BeforeRolloutFailed")["message"]
    eventually(lambda: team.wait_service("db", "BeforeRolloutFailed")["readyReplicas"] == 1)
    assert len(b.host.hooks) == 1
    team.kubectl("annotate", "nodeservice/db", f"{RESTART_ANNOTATION}=now")
    eventually(lambda: len(b.host.hooks) == 2)
    team.edit_service("db", beforeRollout={"args": ["ok"]})
    team.wait_service("db")
    assert (len(b.host.hooks), b.host.started[-1].program.arguments) == (3, ("two",))

    # The object stays for as long as its instance is stopping, unless the host goes away.
    b.host.paused.add("stop")
    team.edit_service("db", stop={"gracePeriod": "1h"})
    team.kubectl("delete", "nodeservice/db", "--wait=false")
    eventually(lambda: [workload.stopping for workload in b.host.workloads.values()] == [True])
    assert team.get("nodeservices", "db")
    team.take_offline(b)
    eventually(lambda: team.get("nodeservices", "db") is None)
    assert "absentServices" not in team.cluster()

    team.delete("nodeclusters", "mesh")
    eventually(lambda: team.get("nodeclusters", "mesh") is None)
    control.restart_operator()
    team.add_cluster()
    team.create("NodeService", "db", DATABASE)
    assert team.wait_service("db", "VolumePinned")["volumes"] == kept
    b.host.paused.clear()
    b.connect()
    assert [instance["node"] for instance in team.wait_service("db")["instances"]] == ["b"]
    assert (a.host.started, team.events("db", "VolumeCreated")) == ([], [made])

    team.edit_service("db", volumes=[])
    eventually(lambda: "no longer mounts the volume data on b" in team.cli("status").stdout)
    team.delete("nodeservices", "db")
    eventually(lambda: team.get("nodeservices", "db") is None)
    file.write_text(json.dumps(manifest("NodeService", "renamed", DATABASE)))
    assert "does not get the data of db/data" in team.cli("plan", file).stdout
    team.create("NodeService", "renamed", DATABASE)
    (made,) = eventually(lambda: team.events("renamed", "VolumeCreated"))
    assert "does not get the data of db/data" in made


def test_ready_waits_for_a_certificate_and_hosts_rebuild_the_record_of_a_volume(
    team, gateway_url, tmp_path
):
    a, b = model_mesh(team, gateway_url, tmp_path, "ab")
    b.host.volumes["db"].add("data")
    a.service_errors = {"acme": {"web": "web.test has no certificate: the name does not resolve"}}
    team.edit_node("a", ingress=True)
    site = {"hosts": ["web.test"], "tls": {"mode": "ACME"}}
    team.add_service("web", image=IMAGE, ports=[{"name": "http", "port": 80}], ingress=site)
    assert "on a, web.test has no certificate" in team.wait_service("web", "AcmePending")["message"]
    a.service_errors = {}
    team.wait_service("web")

    b.disconnect()
    team.create("NodeService", "db", DATABASE)
    assert team.wait_service("db", "VolumePinned")["instances"] == []


def test_a_backup_from_before_the_database_makes_no_empty_one(team, control, gateway_url, tmp_path):
    """The manifests come from Git, so they have no status, and the host with the data is slow."""
    a, b = model_mesh(team, gateway_url, tmp_path, "ab")
    b.disconnect()
    control.stop_operator()
    b.host.volumes["db"].add("data")
    team.patch("nodes", "b", {"metadata": {"finalizers": []}})
    team.delete("nodes", "b")
    team.add_node("b")
    team.create("NodeService", "db", DATABASE)
    control.restart_operator()
    eventually(lambda: "until b has" in team.wait_service("db", "VolumesUnknown")["message"])
    b.connect()
    assert [instance["node"] for instance in team.wait_service("db")["instances"]] == ["b"]
    assert a.host.started == []
