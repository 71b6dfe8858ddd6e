"""A change leaves its canary only on evidence."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv4Network

import pytest

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import NodeStatus
from nodemesh.planning.core.records import Membership, Traits
from nodemesh.planning.network import canaries
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol.report import Liveness, Report

NOW = datetime(2030, 1, 1, tzinfo=UTC)
OLD = NodeClusterSpec.model_validate({"rollout": {"canaries": 1}})
NEW = OLD.but(network=OLD.network.but(port=4000))
MEMBER = Membership(
    cluster="mesh",
    mesh_id="m",
    interface="mesh0",
    address=IPv4Address("10.0.0.1"),
    workload_cidr=IPv4Network("10.1.0.0/24"),
    traits=Traits("worker"),
)
SEES = HostView(MEMBER, Report(Liveness(1, "converged", 1)), None)
OFFLINE = HostView(MEMBER, None, NOW)
MISSES_B = HostView(MEMBER, Report(Liveness(1, "joining", 0, ("b",))), None)


@pytest.mark.parametrize(
    ("canary", "peer", "outcome"),
    [
        (SEES, SEES, "passed"),
        (MISSES_B, SEES, "failed"),
        (MISSES_B, HostView(MEMBER, None, NOW), "passed"),
        (MISSES_B, HostView(MEMBER, None, None), "waiting"),  # The peer is reconnecting.
        (HostView(MEMBER, Report(), None), SEES, "waiting"),
        (OFFLINE, OFFLINE, "waiting"),  # The gateway is away.
        (OFFLINE, SEES, "waiting"),  # It is back, and the peer was the first to reconnect.
        (OFFLINE, HostView(MEMBER, Report(Liveness(1, "joining", 0, ("a",))), None), "failed"),
    ],
)
def test_the_end_of_a_soak(canary, peer, outcome):
    applied, trial = replace(SEES, status=NodeStatus(applied_revision=2)), None
    for _ in range(2):
        trial = canaries.stage(NEW, OLD, trial, 1, {"a": applied, "b": applied}, NOW).trial
    later = NOW + timedelta(days=1)
    staging = canaries.stage(NEW, OLD, trial, 2, {"a": canary, "b": peer}, later)
    assert outcome == ("failed" if staging.problem else "waiting" if staging.trial else "passed")
