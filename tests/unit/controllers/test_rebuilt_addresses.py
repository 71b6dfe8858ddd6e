"""A status that is out of date never gives an address or a range a second holder."""

import pytest

from nodemesh.controllers.cluster.recovery import rebuild_from_statuses
from tests.unit.controllers.test_replanning import CLUSTER, Cluster


@pytest.mark.parametrize(
    "claims",
    [
        {"x": ("10.240.0.1", "10.208.9.0/24")},
        {"x": ("10.240.0.9", "10.208.1.0/24")},
        {"x": ("10.240.0.9", "10.208.9.0/24"), "y": ("10.240.0.9", "10.208.8.0/24")},
    ],
)
def test_no_rebuilt_member_shares_an_address_or_a_range(claims):
    cluster = Cluster()
    store = cluster.store
    for name, (address, workloads) in claims.items():
        status = {"address": address, "workloadCIDR": workloads}
        cluster.put(store.nodes, name, {"cluster": "mesh"}, status=status)
    rebuild_from_statuses(store)
    members = store.members(CLUSTER).values()
    assert len(members) == 2 + len(claims)
    assert len({m.address for m in members}) == len({m.workload_cidr for m in members})
    assert len({m.address for m in members}) == len(members)
