"""Reads what a workload uses, and its limits, from its cgroups of version 1 or 2."""

from collections.abc import Mapping
from pathlib import Path

from nodemesh.protocol.usage import Usage

# Version 1 shows a number close to 2**63 where memory has no limit.
_UNLIMITED = 2**60


def read(cgroups: Mapping[str, Path], earlier_kills: int) -> Usage:
    """`cgroups` has a folder for each controller. Each start of a workload has new ones."""

    def words(controller: str, file: str) -> list[str]:
        try:
            return (cgroups[controller] / file).read_text().split()
        except (KeyError, OSError):
            return []

    def number(controller: str, file: str) -> int | None:
        return _number(*words(controller, file)[:1])

    def entry(controller: str, file: str, name: str) -> int | None:
        found = words(controller, file)
        return _number(found[found.index(name) + 1]) if name in found else None

    if "memory" in cgroups and (cgroups["memory"] / "cgroup.controllers").exists():
        cpu = entry("cpu", "cpu.stat", "usage_usec")
        quota, period = map(_number, words("cpu", "cpu.max") or ["", ""])
        memory, limit = number("memory", "memory.current"), number("memory", "memory.max")
        cache = entry("memory", "memory.stat", "inactive_file")
        kills = entry("memory", "memory.events", "oom_kill")
    else:
        nanoseconds = number("cpuacct", "cpuacct.usage")
        cpu = nanoseconds and nanoseconds // 1000
        quota, period = number("cpu", "cpu.cfs_quota_us"), number("cpu", "cpu.cfs_period_us")
        memory = number("memory", "memory.usage_in_bytes")
        limit = number("memory", "memory.limit_in_bytes")
        cache = entry("memory", "memory.stat", "total_inactive_file")
        kills = entry("memory", "memory.oom_control", "oom_kill")
    return Usage(
        cpu_microseconds=cpu,
        memory=memory and max(0, memory - (cache or 0)),
        processes=number("pids", "pids.current"),
        millicore_limit=1000 * quota // period if quota and period else None,
        memory_limit=limit,
        process_limit=number("pids", "pids.max"),
        out_of_memory_kills=earlier_kills + (kills or 0),
    )


def _number(word: str = "") -> int | None:
    """None for each way of saying that there is no limit: max, -1, or a huge number."""
    return int(word) if word.isdecimal() and int(word) < _UNLIMITED else None
