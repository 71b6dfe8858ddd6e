"""The cgroups of workloads, with cgroup v1 or v2.

All lie under one parent, whose limits leave the host and the agent a reserve. Each workload's has
two children: `program`, on which crun sets its limits, and `monitor` for conmon and the logger.
Under systemd the parent is a slice, and each workload's cgroup is a delegated scope.
"""

import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from nodemesh.agent.linux import daemons, programs, scopes
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.programs import Limits
from nodemesh.protocol.report import Allocatable

log = logging.getLogger(__name__)

ROOT = Path("/sys/fs/cgroup")
PROGRAM, _MONITOR = "program", "monitor"
_PARENT = "nodemesh"
_CONTROLLERS = ("memory", "cpu", "cpuacct", "pids")
_MIB = 2**20
_LEAST_RESERVE, _MOST_RESERVE = 256 * _MIB, 1024 * _MIB
_RESERVED_MILLICORES = 100
# Half of the default, so that the host's own programs come first when the processors are busy.
_CPU_WEIGHT, _CPU_SHARES = 50, 512
_PERIOD_MICROSECONDS, _LEAST_QUOTA = 100_000, 1000


def allocatable() -> Allocatable:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    reserve = min(max(total // 10, _LEAST_RESERVE), _MOST_RESERVE, total // 2)
    return Allocatable(total - reserve, (os.cpu_count() or 1) * 1000 - _RESERVED_MILLICORES)


def _most_processes() -> int:
    """For all workloads together, it is half of what the kernel allows."""
    settings = (Path("/proc/sys/kernel", name) for name in ("pid_max", "threads-max"))
    return min(int(setting.read_text()) for setting in settings) // 2


def _unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def _hierarchies() -> list[Path]:
    """Those that can be changed."""
    tops = [ROOT] if _unified() else [top for top in ROOT.glob("*") if not top.is_symlink()]
    return [top for top in tops if os.access(top / "cgroup.procs", os.W_OK)]


def folders(cgroup: str) -> dict[str, Path]:
    """Where each controller that the kernel offers keeps this cgroup."""
    if not _hierarchies():
        return {}
    if _unified():
        offered = {*(ROOT / "cgroup.controllers").read_text().split(), "cpuacct"}
        return {name: ROOT / cgroup for name in _CONTROLLERS if name in offered}
    return {name: ROOT / name / cgroup for name in _CONTROLLERS if (ROOT / name).is_dir()}


def stand_in() -> list[str]:
    """The start of a command line that runs crun, which refuses a host with nothing at ROOT."""
    if os.path.ismount(ROOT):
        return []
    script = f'mount -t tmpfs tmpfs {ROOT} && exec "$@"'
    return [programs.locate("unshare"), "--mount", "--propagation=slave", "sh", "-c", script, "sh"]


def obstacle(limits: Limits, *, container: bool) -> str | None:
    if container and not _hierarchies():
        return f"a container needs cgroups, and the host has none that can be changed at {ROOT}"
    wanted = {"memory": limits.memory, "cpu": limits.millicores, "pids": limits.processes}
    for controller in (name for name, limit in wanted.items() if limit):
        if controller not in folders(""):
            return (
                f"its limit cannot be enforced, since the host has no {controller} controller at "
                f"{ROOT}; enable that in the host's kernel, or take the limit out of the spec"
            )
    return None


def _make_parent() -> None:
    memory, unified = allocatable().memory, _unified()
    settings = {
        "memory": ("memory.max" if unified else "memory.limit_in_bytes", memory),
        "cpu": ("cpu.weight", _CPU_WEIGHT) if unified else ("cpu.shares", _CPU_SHARES),
        "pids": ("pids.max", _most_processes()),
    }
    _delegate("")
    for controller, folder in folders(_PARENT).items():
        folder.mkdir(exist_ok=True)
        if controller in settings:
            file, value = settings[controller]
            (folder / file).write_text(str(value))
    _delegate(_PARENT)


def _delegate(cgroup: str) -> None:
    """With cgroup v2, a child has only the controllers that its parent hands down."""
    if _unified():
        offered = (ROOT / cgroup / "cgroup.controllers").read_text().split()
        for controller in set(offered) & set(_CONTROLLERS):
            (ROOT / cgroup / "cgroup.subtree_control").write_text(f"+{controller}")


async def _scope(name: str, logger: int, signal: int, seconds: float) -> str | None:
    if not scopes.available():
        return None
    limits = {"MemoryMax": allocatable().memory, "TasksMax": _most_processes()}
    try:
        await scopes.limit_workloads(limits | {"CPUWeight": _CPU_WEIGHT})
        return await scopes.delegate(
            scopes.Scope(name, logger), daemons.scopes_now(), signal, seconds
        )
    except HostError as error:
        log.warning("%s gets a cgroup that systemd does not know of: %s", name, error)
        return None


def without_systemd(name: str) -> str:
    """A workload's cgroup where it gets no scope. systemd removes an empty scope itself."""
    return f"{_PARENT}/{name}"


async def create(name: str, logger: int, signal: int, seconds: float) -> str | None:
    """Make a workload's cgroup, with its logger in it. None if the host has no cgroups.

    systemd uses `signal` and `seconds` if the host shuts down while no agent runs.
    """
    if not _hierarchies():
        return None
    if (cgroup := await _scope(name, logger, signal, seconds)) is None:
        _make_parent()
        cgroup = without_systemd(name)
    for folder in folders(f"{cgroup}/{_MONITOR}").values():
        folder.mkdir(parents=True, exist_ok=True)
    add_monitor(cgroup, logger)
    _delegate(cgroup)
    return cgroup


def add_monitor(cgroup: str, pid: int) -> None:
    for top in _hierarchies():
        with contextlib.suppress(OSError):  # The process has ended, or this is v1's cpuset.
            (top / cgroup / _MONITOR).mkdir(exist_ok=True)
            (top / cgroup / _MONITOR / "cgroup.procs").write_text(str(pid))


def resources(cgroup: str | None, limits: Limits) -> dict[str, Any]:
    """The limits as an OCI runtime takes them."""
    offered = folders(cgroup) if cgroup else {}
    found: dict[str, Any] = {}
    if "pids" in offered:
        # Process 1 does not count. With no limit, one fork bomb still leaves the others room.
        found["pids"] = {
            "limit": limits.processes + 1 if limits.processes else _most_processes() // 2
        }
    if limits.memory:
        found["memory"] = {"limit": limits.memory}
        counters = ("memory.swap.max", "memory.memsw.limit_in_bytes")
        if any((offered["memory"] / file).exists() for file in counters):
            found["memory"]["swap"] = limits.memory  # It is the sum of both, so it gets no swap.
    if limits.millicores:
        quota = max(_LEAST_QUOTA, limits.millicores * _PERIOD_MICROSECONDS // 1000)
        found["cpu"] = {"quota": quota, "period": _PERIOD_MICROSECONDS}
    return found


def memory_kills(cgroup: str) -> int:
    """With v2 the count includes the children's, and so outlasts the cgroup `program`."""
    file = "memory.events" if _unified() else f"{PROGRAM}/memory.oom_control"
    try:
        counts = (folders(cgroup)["memory"] / file).read_text()
    except (KeyError, OSError):
        return 0
    return sum(map(int, re.findall(r"^oom_kill (\d+)", counts, re.MULTILINE)))


def remove(cgroup: str = _PARENT) -> None:
    """Remove what is empty of it."""
    for top in _hierarchies():
        for folder, _, _ in os.walk(top / cgroup, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
