"""Fifty real hosts with every feature on, beside the bare commands and Ansible."""

import pytest

from tests.benchmarks import peers, racks
from tests.benchmarks.figures import hold, record, size


@pytest.mark.timeout(3600)
def test_fifty_hosts(lab, team, shared_rack, bare, tmp_path):
    machines = racks.build(lab, team, shared_rack, size(50, 8))
    figures = racks.against_floor(team, machines, bare) | racks.at_rest(machines)
    figures |= racks.joins(team, shared_rack, len(machines)) | racks.repairs(machines)
    record("hosts", figures)
    lab.operator.process.stop()  # It would write fifty statuses while Ansible is timed.
    figures["ansible_seconds"] = peers.ansible_seconds(machines, tmp_path, racks.ports)
    figures["speedup_over_ansible"] = figures["ansible_seconds"] / figures["change_seconds"]
    record("hosts", figures)
    hold(
        figures,
        ratio_to_floor=1.6,
        join_seconds=3,
        host_rss_mb=80,
        change_seconds=figures["ansible_seconds"] / 20,
        agent_rss_mb=60,
        busiest_agent_idle_cpu_percent=0.5,
        firewall_repair_seconds=1,
        interface_repair_seconds=1,
        peer_repair_seconds=10,
    )
