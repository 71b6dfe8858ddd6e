"""A hundred real hosts with every feature on. They must form, change and take a newcomer."""

import time

import pytest

from tests.benchmarks import clock, racks
from tests.benchmarks.figures import record, size


@pytest.mark.timeout(7200)
def test_a_hundred_hosts(lab, team, shared_rack, bare):
    began = time.monotonic()
    machines = racks.build(lab, team, shared_rack, size(50, 8))
    while len(machines) < size(100, 10):  # Two cores cannot start a hundred Serfs at once.
        machines += racks.grow(team, shared_rack, machines, size(10, 2))
        print(f"{len(machines)} hosts after {time.monotonic() - began:.0f} s")
    figures = {"setup_seconds": time.monotonic() - began}
    figures |= racks.against_floor(team, machines, bare) | racks.at_rest(machines)
    figures["operator_rss_mb"] = clock.rss_mb(lab.operator.process.pid)
    record("hosts_100", figures)
    record("hosts_100", figures | racks.joins(team, shared_rack, len(machines)))
