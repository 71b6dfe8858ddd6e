"""The edits and accidents after which a database could come up empty, and how the user is told."""

import pytest

from nodemesh.api.node import NodeStatus
from tests.support.model_cluster import DATA, ModelCluster
from tests.unit.planning.rollout.test_pinning import copy_to, database, delete_on, scale

FILES = [{"name": "files", "mountPath": "/data"}]
CONNECTED = {"type": "Reachable", "status": "True", "reason": "Connected", "message": ""}


def unused(cluster):
    condition = cluster.status().condition("VolumesInUse")
    return condition and condition.message


@pytest.mark.parametrize("path", ["/data", "/data/", "/data/18"])
@pytest.mark.parametrize("deleted", [False, True])
def test_a_renamed_volume_is_not_made_empty(path, deleted):
    cluster, renamed = database(), [{"name": "files", "mountPath": path}]
    if deleted:
        cluster.delete()
    assert "WARNING" in cluster.plan(volumes=renamed)[-1]
    assert scale(cluster, 1, volumes=renamed) == ("" if deleted else "b")
    assert (cluster.holders(), cluster.hosts["b"].volumes["web"]) == ("b", {"data"})
    assert cluster.ready().startswith("VolumeRenamed: the volume files would start empty")
    assert (scale(cluster, 1), cluster.ready()[:9], unused(cluster)) == ("b", "Available", None)


@pytest.mark.parametrize("remedy", ["import", "delete", "mount"])
def test_each_remedy_for_a_renamed_volume_works(remedy):
    cluster, volumes = database(), FILES
    scale(cluster, 0, volumes=volumes)
    assert scale(cluster, 1, volumes=volumes) == ""
    if remedy == "import":
        copy_to(cluster, "b", "files")
    elif remedy == "delete":
        delete_on(cluster, "b")
    else:
        volumes = [*FILES, {"name": "data", "mountPath": "/old"}]
    assert (scale(cluster, 1, volumes=volumes), cluster.ready()[:9]) == ("b", "Available")


def test_a_volume_that_left_the_spec_is_named_until_it_is_deleted():
    cluster = database()
    cluster.hosts["b"].volumes["web"].add("backups")  # A NodeJob's own.
    assert scale(cluster, 1, volumes=[]) == "b"
    assert unused(cluster).startswith("the spec no longer mounts the volume data on b")
    delete_on(cluster, "b")
    cluster.settle()
    assert unused(cluster) is None


def test_a_copy_that_turns_up_after_an_empty_volume_was_made_is_named():
    cluster = ModelCluster()
    late = cluster.members.pop("c")
    cluster.hosts["c"].volumes["web"].add("data")
    assert scale(cluster, 1) == "a"
    cluster.members["c"] = late
    assert cluster.settle() == "a"
    assert unused(cluster).startswith("c has a copy of the volume data that no replica uses")
    assert [scale(cluster, 2), scale(cluster, 1), unused(cluster)] == ["ac", "a", None]


@pytest.mark.parametrize("returns", [True, False])
@pytest.mark.parametrize("status", [None, NodeStatus()])
def test_after_a_restore_no_volume_is_made_until_the_hosts_had_time_to_connect(status, returns):
    cluster = ModelCluster()
    cluster.hosts["c"].volumes["web"].add("data")
    cluster.offline["c"], cluster.node_statuses["c"] = status and cluster.now, status
    assert scale(cluster, 1) == ""
    assert cluster.ready().startswith("VolumesUnknown: no new volume is made until c has connected")
    if returns:
        cluster.offline.clear()
    cluster.step(300)
    assert cluster.settle() == ("c" if returns else "a")


def test_no_volume_is_made_while_a_host_reconnects():
    cluster = ModelCluster()
    condition = CONNECTED | {"lastTransitionTime": cluster.now, "observedGeneration": 1}
    cluster.node_statuses["c"] = cluster.node_statuses["c"].but(
        conditions=NodeStatus.model_validate({"conditions": [condition]}).conditions
    )
    cluster.offline["c"] = None
    assert (scale(cluster, 1), cluster.ready()[:14]) == ("", "VolumesUnknown")
    cluster.offline.clear()
    assert cluster.settle() == "a"


def test_scaling_down_keeps_the_first_replica_even_if_it_cannot_run():
    cluster = database()
    member = cluster.members.pop("b")
    cluster.hosts["b"].running, cluster.hosts["b"].mesh = {}, None
    assert scale(cluster, 2) == "a"
    assert (scale(cluster, 1), cluster.ready()[:12]) == ("a", "VolumePinned")
    cluster.members["b"] = member
    assert cluster.settle() == "b"


def test_the_first_replica_is_still_the_first_after_every_node():
    cluster = database()
    cluster.edit_node("b", maintenance=True)
    assert scale(cluster, 1, everyNode=True) == "ac"
    cluster.edit_node("b")
    assert scale(cluster, 1) == "b"


def test_nothing_starts_while_a_job_restores_the_volume():
    cluster = database()
    scale(cluster, 0)
    cluster.held.add("web")
    assert (scale(cluster, 1), cluster.ready()[:9]) == ("", "HeldByJob")
    cluster.held.clear()
    assert cluster.settle() == "b"


def test_the_plan_warns_of_a_renamed_service():
    cluster = database()
    cluster.settle()
    assert not any("WARNING" in line for line in cluster.plan("other", volumes=DATA))
    cluster.delete()
    (made,) = [line for line in cluster.plan("other", volumes=DATA) if "empty" in line]
    assert made.startswith("WARNING a: the volume other/data is made, empty")
    assert "does not get the data of web/data" in made
