"""What /proc shows of the data that an instance keeps in its host's files.

These functions block, for as long as a network file system may take to answer.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from nodemesh import procfs
from nodemesh.protocol.programs import Program

# An instance's /tmp is its own, and the others hold nothing that lasts.
_NOT_DATA = re.compile(r"/(tmp|dev|proc|sys)(/|$)|.* \(deleted\)$", re.DOTALL)
# A database's journal is appended to as a log is, so only the name tells them apart.
_LOG_NAME = re.compile(r"/logs?(/|$)|[._-](log|out|err)([.-][-\d]+)?$", re.IGNORECASE)
_SHARED_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ \S+ +(/.*)$", re.MULTILINE)
_PATH_IN_TEXT = re.compile(r"/[^\s\"'`;:,=<>|&?()]+")
_MAX_NAMED_PATHS, _MAX_ENTRIES = 64, 256


def may_write(user: int, path: str | Path) -> bool:
    """By the mode alone. An instance's only group has the number of its user."""
    try:
        facts = Path(path).stat()
    except OSError:
        return False
    group_or_other = stat.S_IWGRP if facts.st_gid == user else stat.S_IWOTH
    return bool(facts.st_mode & (stat.S_IWUSR if facts.st_uid == user else group_or_other))


def _on_host(path: str) -> bool:
    return path.startswith("/") and not _NOT_DATA.match(path)


def _is_data(process: Path, descriptor: str, path: str) -> bool:
    facts = (process / "fdinfo" / descriptor).read_text(errors="replace")
    if re.search(r"^lock:.* WRITE ", facts, re.MULTILINE):
        return True
    flags = int(facts.partition("flags:")[2].split()[0], 8)
    if flags & os.O_ACCMODE == os.O_RDONLY or not (process / "fd" / descriptor).is_file():
        return False
    return not (flags & os.O_APPEND and _LOG_NAME.search(path))


def _data_of(process: Path, user: int) -> Iterator[str]:
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError):  # It was closed meanwhile.
            if _on_host(path := str(link.readlink())) and _is_data(process, link.name, path):
                yield path
    mapped = _SHARED_MAPPING.findall((process / "maps").read_bytes())
    yield from filter(_on_host, map(os.fsdecode, mapped))
    # Redis, for one, holds no file open, and saves to its working folder when it is stopped.
    folder = str((process / "cwd").readlink())
    if _on_host(folder) and not _LOG_NAME.search(folder) and may_write(user, process / "cwd"):
        yield folder


def _changed(path: Path, user: int, since: float) -> Iterator[str]:
    """The user's files at this path, or directly in it, that were written since then."""
    if not may_write(user, path):
        return
    for file in islice(path.iterdir(), _MAX_ENTRIES) if path.is_dir() else [path]:
        with contextlib.suppress(FileNotFoundError):
            facts = file.lstat()
            written = stat.S_ISREG(facts.st_mode) and facts.st_mtime > since
            harmless = file.suffix == ".pid" or _LOG_NAME.search(str(file))
            if written and facts.st_uid == user and not harmless:
                yield str(file)


def named_paths(settings: Iterable[str]) -> list[Path]:
    """The host's paths that occur in the words of a command, or the values of an environment."""
    named = (os.path.normpath(path) for text in settings for path in _PATH_IN_TEXT.findall(text))
    paths = {"/" + path.lstrip("/") for path in named} - {"/"}  # A URL has several slashes.
    return [Path(path) for path in sorted(paths) if _on_host(path)][:_MAX_NAMED_PATHS]


def place_on_host(path: str, program: Program | None) -> str | None:
    """Where the host has what the program sees at this path, if another instance could open it.

    A container's own root is its alone, and a kept volume is given to one instance at a time.
    """
    if program is None:
        return path
    mounts = [mount for mount in program.mounts if Path(path).is_relative_to(mount.path)]
    if (mount := max(mounts, key=lambda mount: len(mount.path), default=None)) is None:
        return None if program.image else path
    if mount.host_path and not mount.read_only:
        return str(mount.host_path / Path(path).relative_to(mount.path))
    return None


def may_share_data(program: Program | None) -> bool:
    if program and program.image:
        return any(mount.host_path and not mount.read_only for mount in program.mounts)
    return True


def data_paths(
    leader: int, user: int, named: Iterable[Path], program: Program | None = None
) -> list[str]:
    """The host's files and folders in which the instance of process `leader` keeps data."""
    found: set[str] = set()
    with contextlib.suppress(OSError):  # It has ended.
        # The instance's own /proc lists exactly its processes, once it is mounted.
        listing = Path(f"/proc/{leader}/root/proc")
        if listing.stat().st_dev == Path("/proc").stat().st_dev:
            return []
        # Process 1 is never the program, and for a moment it is crun, with files of its own.
        for process in [p for p in listing.iterdir() if p.name.isdecimal() and p.name != "1"]:
            with contextlib.suppress(OSError):
                paths = _data_of(
                    process, process.stat().st_uid if program and program.image else user
                )
                found.update(filter(None, (place_on_host(path, program) for path in paths)))
    # A program may open a file only for the moment of each write, which /proc does not show.
    for path in () if found else named:
        with contextlib.suppress(OSError):
            found.update(_changed(path, user, time.time() - procfs.age(leader)))
    return sorted(found)


def confined_process(user: int, jobs: Iterable[int]) -> int | None:
    """A live process of any instance that runs as this user, whether or not the agent knows it.

    `jobs` has a process of each job, since a service's jobs have its user too.
    """
    others = set()
    for pid in (os.getpid(), *jobs):
        with contextlib.suppress(OSError):
            others.add(Path(f"/proc/{pid}/ns/pid").readlink())
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            owned = Path(f"/proc/{pid}").stat().st_uid == user
            if (
                owned
                and Path(f"/proc/{pid}/ns/pid").readlink() not in others
                and procfs.identity(pid)
            ):
                return pid
    return None
