"""When a status may stand in for a missing record, and when the cluster must wait instead."""

from unittest import mock

import pytest

from nodemesh.api.base import LEAVE_FINALIZER, Key
from nodemesh.controllers.cluster.recovery import rebuild_from_statuses, unknown_member
from nodemesh.controllers.runtime.store import Store

MEMBER = {"meshID": "m1", "address": "10.240.0.1", "workloadCIDR": "10.208.1.0/24"}
DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
NODE = Key("team", "a")


def started(cluster_status, node_status, cluster="mesh", **metadata):
    store, common = Store(mock.Mock()), {"namespace": "team", "resourceVersion": "1"}
    status = {"desiredRevision": 3, **cluster_status}
    store.clusters.put({"metadata": common | {"name": "mesh"}, "status": status})
    other = MEMBER | {"address": "10.240.0.2", "workloadCIDR": "10.208.2.0/24"}
    nodes = {"b": (other, "mesh", {})}
    nodes |= {} if node_status is None else {"a": (node_status, cluster, metadata)}
    for name, (status, names, more) in nodes.items():
        meta = common | {"name": name, **more}
        store.nodes.put({"metadata": meta, "spec": {"cluster": names}, "status": status})
    rebuild_from_statuses(store)
    return store


@pytest.mark.parametrize(
    ("metadata", "rebuilt"),
    [({}, True), (DELETED | {"finalizers": [LEAVE_FINALIZER]}, True), (DELETED, False)],
)
def test_a_node_whose_deletion_was_recorded_is_not_brought_back(metadata, rebuilt):
    assert bool(started({}, MEMBER, **metadata).records.nodes[NODE].membership) == rebuilt


@pytest.mark.parametrize(
    ("cluster_status", "node_status", "cluster", "stalls"),
    [
        ({"phase": "Active"}, MEMBER, "mesh", False),
        ({"phase": "Active"}, {}, "mesh", True),
        ({"phase": "Active"}, {}, "other", False),
        ({"phase": "Active"}, None, None, False),
        ({"phase": "Active", "absentNodes": ["a"]}, None, None, True),
        ({}, None, None, True),
    ],
)
def test_an_unreadable_record_stalls_only_a_cluster_that_could_lose_a_peer(
    cluster_status, node_status, cluster, stalls
):
    store = started(cluster_status, node_status, cluster)
    store.records.nodes.unreadable[NODE] = "it is damaged"
    mesh = store.clusters.get(NODE.sibling("mesh"))
    assert bool(unknown_member(store, mesh)) == stalls
