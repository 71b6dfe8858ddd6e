"""Reading usage and limits from the files of both cgroup versions."""

import pytest

from nodemesh.agent.workloads.isolation import usage
from nodemesh.controllers.requests.top import with_rates
from nodemesh.controllers.runtime.usage import Measurement
from nodemesh.protocol.usage import Usage, WorkloadUsage

VERSION_1 = {
    "memory.oom_control": "oom_kill_disable 0\noom_kill 2",
    "cpuacct.usage": "2500000999",
    "cpu.cfs_quota_us": "50000",
    "cpu.cfs_period_us": "100000",
    "memory.usage_in_bytes": "9000",
    "memory.limit_in_bytes": "65536",
    "memory.stat": "inactive_file 1\ntotal_inactive_file 1000",
    "pids.current": "4",
    "pids.max": "50",
}
VERSION_2 = {
    "cgroup.controllers": "cpu memory pids",
    "memory.events": "oom 5\noom_kill 2",
    "cpu.stat": "usage_usec 2500000\nuser_usec 7",
    "cpu.max": "50000 100000",
    "memory.current": "9000",
    "memory.max": "65536",
    "memory.stat": "active_file 1\ninactive_file 1000",
    "pids.current": "4",
    "pids.max": "50",
}
NO_LIMITS = {
    "cpu.cfs_quota_us": "-1",
    "memory.limit_in_bytes": "9223372036854771712",
    "cpu.max": "max 100000",
    "memory.max": "max",
    "pids.max": "max",
}


def read(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text + "\n")
    return usage.read(dict.fromkeys(("cpu", "cpuacct", "memory", "pids"), folder), 1)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_both_versions_give_the_same_figures(tmp_path, files):
    assert read(tmp_path, files) == Usage(2_500_000, 8000, 4, 500, 65536, 50, 3)
    assert read(tmp_path, NO_LIMITS) == Usage(2_500_000, 8000, 4, out_of_memory_kills=3)


def test_what_cannot_be_read_is_unknown_and_not_zero(tmp_path):
    assert usage.read({}, 0) == usage.read({"memory": tmp_path / "gone"}, 0) == Usage()
    assert read(tmp_path, {"cgroup.controllers": "", "cpu.stat": "usage_usec 5"}) == Usage(
        5, out_of_memory_kills=1
    )


def test_a_workload_that_was_started_between_two_measurements_has_no_rate():
    def measurement(time, **used):
        rows = [WorkloadUsage("web", key, "a", False, 0, Usage(n)) for key, n in used.items()]
        return Measurement(rows, time)

    first = measurement(10, steady=1_000_000, restarted=9_000_000)
    last = measurement(12, steady=2_000_000, restarted=100, new=100)
    assert [row.millicores for row in with_rates(first, last)] == [500, None, None]
