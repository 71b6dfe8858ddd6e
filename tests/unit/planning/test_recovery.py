"""What a lost record is rebuilt as, and when nothing proves what it was."""

from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.planning import recovery
from nodemesh.planning.core.records import UNKNOWN_VERSION, InstanceRecord, Membership, Traits
from nodemesh.planning.services.scheduling import HostView, instance_id, version_of
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.quorum import Data, Lineage, MemberState
from nodemesh.protocol.report import Report

NOW = datetime(2030, 1, 1, tzinfo=UTC)
MEMBERS = {
    name: Membership(
        "mesh",
        "m1",
        "mesh0",
        IPv4Address(f"10.240.0.{n}"),
        IPv4Network(f"10.208.{n}.0/24"),
        Traits("control-plane"),
    )
    for n, name in enumerate("abcde", 1)
}


def resource(kind, spec, **status):
    metadata = {"name": "x", "generation": 1}
    return kind.read({"metadata": metadata, "spec": spec, "status": status})


def host(name, state):
    """`state` is "offline", "empty", or the epoch of the host's quorum data."""
    if isinstance(state, str):
        return HostView(MEMBERS[name], Report() if state == "empty" else None)
    data = Data(Lineage("m1", state), name, secured=True)
    return HostView(MEMBERS[name], Report(quorum=MemberState(data)))


@given(st.lists(st.sampled_from(["offline", "empty", 1, 2]), min_size=5, max_size=5), st.booleans())
def test_a_quorum_that_had_formed_is_never_founded_again(states, status_remains):
    status = {"quorum": {"membershipVersion": 7}} if status_remains else {}
    cluster = resource(NodeCluster, {"quorum": {"initialPeers": ["a"]}}, **status)
    hosts = {name: host(name, state) for name, state in zip(MEMBERS, states, strict=True)}
    rebuilt = recovery.cluster_record(cluster, MEMBERS, hosts)
    assert isinstance(rebuilt, Problem) == ("offline" in states)
    if not isinstance(rebuilt, Problem):
        epochs = [state for state in states if state != "empty"]
        assert rebuilt.quorum.formed == bool(epochs or status_remains)
        if epochs:
            newest = {n for n, state in zip(MEMBERS, states, strict=True) if state == max(epochs)}
            assert (rebuilt.quorum.epoch, rebuilt.quorum.members.keys()) == (max(epochs), newest)


@pytest.mark.parametrize(
    ("spec", "mesh_of_a", "cause"),
    [
        ({}, "m2", "different meshes"),
        ({"network": {"cidr": "10.9.0.0/16"}}, "m1", "does not fit"),
        ({"network": {"interface": "other"}}, "m1", "does not fit"),
        ({"rollout": {}}, "m1", "remove spec.rollout"),
    ],
)
def test_a_cluster_record_that_nothing_proves_is_not_rebuilt(spec, mesh_of_a, cause):
    members = MEMBERS | {"a": replace(MEMBERS["a"], mesh_id=mesh_of_a)}
    problem = recovery.cluster_record(resource(NodeCluster, spec), members, {})
    assert (problem.reason, cause in problem.message) == ("RecordLost", True)


def test_only_an_instance_that_is_proved_to_run_the_spec_may_be_started():
    spec = {"cluster": "mesh", "command": ["/bin/db"]}
    version = version_of(resource(NodeService, spec).spec, None)

    def listed(node, runs, ready):
        key = instance_id("x", InstanceRecord(node, runs, IPv4Address("10.208.0.2")))
        return {"id": key, "node": node, "address": "10.208.0.2", "ready": ready, "updated": True}

    instances = [listed("a", version, True), listed("b", "old", True), listed("c", version, False)]
    strategy = {"type": "Recreate", "reason": "HoldsData", "message": ""}
    service = resource(NodeService, spec, instances=instances, strategy=strategy)
    record = recovery.service_record(service, NOW)
    assert [p.version for p in record.instances.values()] == [version, *[UNKNOWN_VERSION] * 2]
    assert all(placed.data for placed in record.instances.values())
    assert record.data_nodes == ("a", "b", "c")


def test_an_owed_leave_is_still_owed():
    owed = {"cluster": "mesh", "interface": "mesh0", "address": "10.240.0.1"}
    node = resource(Node, {}, pendingLeave=owed | {"workloadCIDR": "10.208.1.0/24"})
    leave = recovery.node_record(node, [recovery.KnownMesh("mesh", "m1", None)]).leave
    assert (leave.mesh_id, leave.address) == ("m1", MEMBERS["a"].address)


def test_a_deployment_stays_halted_and_keeps_its_hosts_in_flight():
    spec = {"cluster": "mesh", "revision": "1", "selector": {"all": True}, "apply": ["/bin/true"]}
    status = {"inFlight": ["a"], "failures": [{"node": "b", "message": "no"}]}
    deployment = resource(HostDeployment, spec, observedGeneration=1, **status)
    record = recovery.deployment_record(deployment, NOW)
    assert (record.revision, list(record.in_progress), record.failures) == ("1", ["a"], {"b": "no"})


def test_a_quorum_that_had_formed_is_remembered_while_the_spec_has_none():
    cluster = resource(NodeCluster, {}, quorum={"membershipVersion": 7})
    assert recovery.cluster_record(cluster, MEMBERS, {}).quorum.formed
