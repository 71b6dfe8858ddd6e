"""What a lab server boots from: a minimal Debian, and systemd-nspawn. Both are kept for reuse."""

import fcntl
import os
import tempfile
from pathlib import Path

from nodemesh.errors import NodemeshError, one_line
from nodemesh.lab import tools

SUITES = {12: "bookworm", 13: "trixie"}
NEWEST = max(SUITES)
_PACKAGES = "systemd,systemd-sysv,systemd-resolved,dbus,curl"
# Installing these would upgrade the machine's own systemd, so they are only unpacked.
_NSPAWN_PACKAGES = ["systemd-container", "libsystemd-shared"]
# What debootstrap mounts ends with its namespace, and is no part of the archive.
_BOOTSTRAP = f"""
unshare --mount --pid --ipc --uts --cgroup --fork --kill-child --mount-proc \\
    debootstrap --variant=minbase --include={_PACKAGES} "$1" "$PWD/root"
rm root/var/cache/apt/archives/*.deb
tar --create --file=root.tar --directory=root --exclude='./dev/*' .
"""


def _folder() -> Path:
    return tools.folder() / "servers"


def archive(debian: int) -> Path:
    return _folder() / f"debian-{debian}.tar"


def nspawn() -> list[str]:
    """A command prefix that runs systemd-nspawn."""
    files = _folder() / "nspawn"
    libraries = next(files.glob("**/libsystemd-shared-*.so")).parent
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(files / "usr/bin/systemd-nspawn")]


def install(debian: int, progress: tools.Progress) -> None:
    """Make what is missing. This needs root, and Debian's mirror."""
    _folder().mkdir(parents=True, exist_ok=True)
    with (_folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Labs that run side by side share the tools.
        if not (_folder() / "nspawn").exists():
            progress("Unpacking systemd-nspawn")
            tools.install_libraries(["libsystemd-shared"])
            with tools.staging(_folder() / "nspawn") as root:
                tools.unpack(_NSPAWN_PACKAGES, root)
        if not archive(debian).exists():
            tools.install(progress, {"debootstrap": "debootstrap"}, {})
            progress(f"Building a Debian {debian} system, which takes about a minute")
            _bootstrap(debian)


def _bootstrap(debian: int) -> None:
    with tempfile.TemporaryDirectory(dir=_folder()) as scratch:
        command = ["sh", "-ec", _BOOTSTRAP, "sh", SUITES[debian]]
        done = tools.attempt(command, cwd=scratch, env=os.environ | {"PATH": tools.search_path()})
        if done.returncode:
            output = one_line((done.stdout + done.stderr)[-300:])
            raise NodemeshError(f"debootstrap could not build Debian {debian}: {output}")
        Path(scratch, "root.tar").rename(archive(debian))
