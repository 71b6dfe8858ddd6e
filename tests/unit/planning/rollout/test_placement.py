"""Placement by requests, permissions and agent version, and `everyNode`."""

import pytest

from nodemesh.planning.core.documents import cluster_state
from nodemesh.protocol.report import Allocatable
from tests.support.model_cluster import ModelCluster

LARGE = {"resources": {"requests": {"memory": "600Mi"}}}
HOST_PATH = {"volumes": [{"name": "media", "mountPath": "/media", "hostPath": "/srv"}]}


def small(names):
    cluster = ModelCluster(names)
    for host in cluster.hosts.values():
        host.allocatable = Allocatable(2**30, 1000)
    return cluster


@pytest.mark.parametrize(
    ("resources", "lack"),
    [
        ({"requests": {"memory": "600Mi"}}, "InsufficientMemory: a has 424Mi of memory left"),
        ({"limits": {"memory": "600Mi"}}, "InsufficientMemory: a has 424Mi of memory left"),
        ({"requests": {"cpu": "600m"}}, "InsufficientCPU: a has 400m of CPU left"),
    ],
)
def test_requests_are_counted_against_what_a_node_has(resources, lack):
    cluster = small("ab")
    for name in ("one", "two", "web"):
        cluster.want(name, resources=resources)
    assert [cluster.settle(name) for name in ("one", "two", "web")] == ["a", "b", ""]
    assert cluster.ready().startswith(lack)
    cluster.delete("two")
    assert cluster.settle() == "b"


def test_a_rolling_update_needs_room_for_the_overlap():
    cluster = small("a")
    cluster.want(**LARGE)
    cluster.settle()
    assert "set `strategy: Recreate`" in cluster.plan(**LARGE, command=["two"])[0]
    cluster.want(**LARGE, command=["two"])
    cluster.settle()
    assert (cluster.commands(), "set `strategy: Recreate`" in cluster.ready()) == (["good"], True)
    cluster.want(**LARGE, command=["two"], strategy="Recreate")
    cluster.settle()
    assert cluster.commands() == ["two"]
    cluster.want(resources={"limits": {"memory": "2Gi"}}, strategy="Recreate")
    cluster.settle()
    assert (cluster.commands(), cluster.ready()[:18]) == (["two"], "InsufficientMemory")


def test_with_no_room_for_the_overlap_a_spare_node_is_used():
    cluster = small("abc")
    cluster.want(**LARGE, replicas=2)
    cluster.settle()
    cluster.want(**LARGE, replicas=2, command=["two"])
    for _ in range(30):
        cluster.step()
        nodes = [node for node, _, _ in cluster.running()]
        assert (cluster.serving() >= 2, len(set(nodes))) == (True, len(nodes))
    assert cluster.commands() == ["two", "two"]


@pytest.mark.parametrize(
    ("spec", "permission"),
    [(HOST_PATH, "host-paths"), ({"capabilities": ["NET_RAW"]}, "capabilities")],
)
def test_a_permission_is_asked_of_the_host(spec, permission):
    cluster = ModelCluster("ab")
    cluster.want()
    cluster.settle()
    cluster.want(**spec, command=["two"])
    cluster.settle()
    assert cluster.commands() == ["good"]
    assert (
        f"NotAllowedOnHost: the agent on a must run with `--allow {permission}`" in cluster.ready()
    )
    cluster.edit_node("b", permissions=("services", permission))
    assert (cluster.settle(), cluster.commands()) == ("b", ["two"])


def test_an_older_agent_gets_only_what_it_understands():
    cluster = ModelCluster("a")
    host, spec = cluster.hosts["a"], {"image": None, "envFrom": [{"secretRef": {"name": "env"}}]}
    cluster.edit_node("a", step_versions={})
    cluster.want()
    assert cluster.settle() == ""
    assert cluster.ready() == "AgentTooOld: the agent on a is too old for image; upgrade it"
    assert host.mesh.private.images == {}
    cluster.set_secret("env", KEY="1")
    cluster.want(**spec)
    assert cluster.settle() == "a"
    assert [workload.program.sources for workload in host.workloads.values()] == [{}]
    cluster.set_secret("env", **{"with.dot": "1"})
    assert cluster.settle() == "a"
    assert [workload.program for workload in host.workloads.values()] == [None]
    assert "too old for the names of its variables" in cluster.ready()


def test_every_node_follows_the_members_and_survives_a_typo():
    cluster = ModelCluster()
    late = cluster.members.pop("c")
    cluster.want(everyNode=True)
    assert cluster.settle() == "ab"
    cluster.members["c"] = late
    assert cluster.settle() == "abc"
    cluster.edit_node("a", maintenance=True)
    assert (cluster.settle(), cluster.ready()) == ("bc", "Available: 2 of 2 instances are ready")
    cluster.want(everyNode=True, placement={"matchLabels": {"no": "such"}})
    assert (cluster.settle(), cluster.ready()[:11]) == ("bc", "TooFewNodes")
    cluster.want(everyNode=True, placement={"nodes": ["c"]})
    assert cluster.settle() == "c"
    cluster.want(everyNode=True, replicas=0)
    assert cluster.settle() == ""


def test_the_clusters_state_names_every_node_only_where_it_is_set():
    cluster = ModelCluster()
    cluster.want("one")
    cluster.want("all", everyNode=True)
    specs = {name: service.spec for name, service in cluster.services.items()}
    shown = cluster_state("mesh", cluster.spec, {}, specs, {})["services"]
    assert shown["all"] == shown["one"] | {"everyNode": True} != shown["one"]
