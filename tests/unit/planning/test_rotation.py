"""A key is rotated only when that cuts nobody off."""

from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.features.wireguard.keys import DeviceKey
from nodemesh.api.node import FailedAttempt, Node, NodeStatus
from nodemesh.planning.core.records import Membership, Traits
from nodemesh.planning.network import rotation
from nodemesh.planning.status.conditions import Finding, stamp
from nodemesh.protocol.report import Liveness, Report

NOW, HOUR, REVISION = datetime(2026, 1, 1, tzinfo=UTC), timedelta(hours=1), 7
PLACE = ("c", "m", "i", IPv4Address("10.0.0.1"), IPv4Network("10.1.0.0/24"), Traits("worker"))


def status(tunnel, applied=REVISION, failed=None):
    attempt = failed and FailedAttempt(revision=REVISION, step=failed)
    progress = NodeStatus(applied_revision=applied, failed_attempt=attempt)
    findings = [Finding("WireGuardReady", tunnel, "R", "m")]
    return stamp(progress, Node(metadata={"name": "a"}), findings, NOW)


# Each state's status, and whether a host in it can take a new key.
STATES = {
    "converged": (status(True), True),
    "ingress fails": (status(True, 6, "ingress"), True),
    "tunnel fails": (status(False, 6, "wireguard"), False),
    "firewall fails": (status(None, 6, "firewall"), False),
    "tunnel drifted": (status(False), False),
    "behind": (status(True, 6), False),
    "off the gateway": (status(True), False),
    "leaving": (None, False),
}
names = st.sampled_from("abcde")


@given(st.dictionaries(names, st.tuples(st.sampled_from(sorted(STATES)), st.sets(names))))
def test_a_due_key_rotates_unless_the_host_or_a_live_peer_cannot_take_it(hosts):
    members = {name: Membership(*PLACE, name, key_since=NOW - HOUR) for name in hosts}
    reports, obstacles = {}, {}
    for name, (state, missing) in hosts.items():
        if state != "off the gateway":
            liveness = Liveness(1, "converged", missing=tuple(missing - {name}))
            reports[name] = Report(liveness, keys=(name, f"next-{name}"))
        if found := rotation.obstacle(STATES[state][0], REVISION, connected=name in reports):
            obstacles[name] = found
    result = rotation.rotate(members, reports, obstacles, {}, HOUR, NOW)

    unable = {name for name, (state, _) in hosts.items() if not STATES[state][1]}
    for name, report in reports.items():
        cut_off = unable - set(report.liveness.missing)
        assert result.members[name].public_key == (name if cut_off else f"next-{name}")
        assert (name in result.waiting) == bool(cut_off)
        for peer in cut_off:
            assert hosts[peer][0] == "behind" or f" {peer} " in result.waiting[name]
    assert bool(result.recheck) == bool(result.waiting)


def test_a_host_that_cannot_write_moves_to_its_stored_successor_and_no_further(tmp_path):
    (folder := tmp_path / "state").mkdir()
    key = DeviceKey(folder / "wireguard.json")
    key.use(key.publics[0])
    folder.rename(tmp_path / "away")
    folder.touch()  # Nothing can be written below a file.
    successor = key.publics[1]
    key.use(successor)
    assert key.publics[0] == successor
    with pytest.raises(OSError, match=r"directory|exists"):
        key.use(key.publics[1])
