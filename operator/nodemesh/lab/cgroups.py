"""Cgroups for lab components that manage cgroups themselves, such as systemd or a kubelet.

Each gets a child of the caller's cgroup in every hierarchy, so the caller's limits still hold.
It sees that child as the root, and cannot reach a cgroup of the machine.
"""

import errno
import os
import secrets
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from nodemesh.errors import NodemeshError
from nodemesh.lab.processes import TIMEOUT

_ROOT = Path("/sys/fs/cgroup")
_JOIN = 'until [ "$1" = -- ]; do echo 0 > "$1/cgroup.procs"; shift; done; shift; exec "$@"'


@dataclass(frozen=True)
class _Hierarchy:
    mount_point: Path
    controllers: str  # Empty for cgroup v2.
    own: Path  # The caller's cgroup.


def _hierarchies() -> list[_Hierarchy]:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if Path(m.mountpoint).is_relative_to(_ROOT)
    ]
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for mount in mounts:
            has_them = set(controllers.split(",")) <= set(mount.opts.split(","))
            if has_them if controllers else mount.fstype == "cgroup2":
                place = Path(mount.mountpoint)
                found.append(_Hierarchy(place, controllers, place / own.lstrip("/")))
    return found


def writable() -> bool:
    """They are not in some containers, in which a lab can still run its plain hosts."""
    found = _hierarchies()
    return bool(found) and all(os.access(hierarchy.own, os.W_OK) for hierarchy in found)


def mount_script() -> str:
    """Shell lines that mount the hierarchies as the machine has them.

    Run them after `Cgroups.enter`, in a mount namespace of the component's own.
    """
    lines = [f"mount -t tmpfs -o mode=755 tmpfs {_ROOT}"]
    for hierarchy in _hierarchies():
        place, controllers = shlex.quote(str(hierarchy.mount_point)), hierarchy.controllers
        kind = f"cgroup -o {controllers}" if controllers else "cgroup2"
        lines += [f"mkdir -p {place}", f"mount -t {kind} cgroup {place}"]
    return "\n".join(lines)


class Cgroups:
    """The cgroups of one component. They are recorded in the lab's folder before they are made."""

    def __init__(self, folder: Path, name: str) -> None:
        self._record = folder / "cgroups" / name

    def create(self, *, with_limits: bool = False) -> None:
        """Make them anew. Whatever ran in the old ones must have been stopped.

        `with_limits` is for a component that needs the controllers. With cgroup v2 it is put under
        the root, since the caller's cgroup holds processes, and so cannot delegate controllers.
        """
        self.remove()
        name = f"nodemesh-lab-{self._record.name}-{secrets.token_hex(4)}"
        groups = {
            (_ROOT if with_limits and each.mount_point == _ROOT else each.own) / name: each
            for each in _hierarchies()
        }
        self._record.parent.mkdir(exist_ok=True)
        self._record.write_text("".join(f"{group}\n" for group in groups))
        for group, hierarchy in groups.items():
            group.mkdir()
            if "cpuset" in hierarchy.controllers.split(","):  # It starts with no CPUs or memory.
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((group.parent / setting).read_text())

    @property
    def created(self) -> bool:
        return self._record.exists()

    def enter(self) -> list[str]:
        """A command prefix that runs the command in these cgroups, in a new cgroup namespace.

        It does not fork, and needs the machine's own /sys/fs/cgroup.
        """
        return ["sh", "-ec", _JOIN, "sh", *self._groups(), "--", "unshare", "--cgroup", "--"]

    def join(self, child: str) -> list[str]:
        """Like `enter`, but with no new namespace, and in the cgroup `child` where that exists."""
        groups = [
            f"{group}/{child}" if Path(group, child).exists() else group for group in self._groups()
        ]
        return ["sh", "-ec", _JOIN, "sh", *groups, "--"]

    def remove(self) -> None:
        """Remove them and all below them, once the processes that were killed have gone."""
        deadline = time.monotonic() + TIMEOUT
        for group in self._groups():
            while not _removed(group):
                if time.monotonic() > deadline:
                    raise NodemeshError(f"processes still run in {group}; end them, and try again")
                time.sleep(0.02)
        self._record.unlink(missing_ok=True)

    def _groups(self) -> list[str]:
        return self._record.read_text().splitlines() if self._record.exists() else []


def _removed(group: str) -> bool:
    try:
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
        return False
    return True


def remove_all(folder: Path) -> None:
    for record in sorted(folder.glob("cgroups/*")):
        Cgroups(folder, record.name).remove()
