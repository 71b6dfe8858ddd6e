"""Walking through a volume, whose program may be changing it, without ever leaving it."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodemesh.agent.linux.programs import HostError

MAX_DEPTH = 128
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Non-blocking, in case the file has just become a pipe.
_OPEN_ENTRY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
# It has gone, or has become a link or a socket.
_CHANGED = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EINVAL)


class Entry(NamedTuple):
    path: str  # As in "./base/1".
    facts: os.stat_result
    descriptor: int | None = None  # Of a file or folder. It is open until the next entry.
    target: str = ""  # Of a symbolic link.


def walk(top: Path) -> Iterator[Entry]:
    """Yield each folder before what it holds."""
    descriptor = os.open(top.resolve(), OPEN_FOLDER)
    try:
        yield from _visit(Entry(".", os.fstat(descriptor), descriptor))
    finally:
        os.close(descriptor)


def _visit(entry: Entry) -> Iterator[Entry]:
    yield entry
    if entry.descriptor is None or not stat.S_ISDIR(entry.facts.st_mode):
        return
    if entry.path.count("/") > MAX_DEPTH:
        raise HostError(f"its folders are nested deeper than the limit of {MAX_DEPTH}")
    with os.scandir(entry.descriptor) as children:
        for child in children:
            if found := _open(entry.descriptor, child.name, f"{entry.path}/{child.name}"):
                try:
                    yield from _visit(found)
                finally:
                    if found.descriptor is not None:
                        os.close(found.descriptor)


def _open(parent: int, name: str, path: str) -> Entry | None:
    try:
        facts = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_ISLNK(facts.st_mode):
            return Entry(path, facts, target=os.readlink(name, dir_fd=parent))
        if not (stat.S_ISREG(facts.st_mode) or stat.S_ISDIR(facts.st_mode)):
            return Entry(path, facts)
        descriptor = os.open(name, _OPEN_ENTRY, dir_fd=parent)
    except OSError as error:
        if error.errno in _CHANGED:
            return None
        raise
    return Entry(path, os.fstat(descriptor), descriptor)


def measure(top: Path, deadline: float) -> int | None:
    """The bytes that it takes on the disk, if they can be counted in time."""
    total = 0.0
    with contextlib.suppress(OSError, HostError):
        for entry in walk(top):
            if time.monotonic() > deadline:
                return None
            names = 1 if stat.S_ISDIR(entry.facts.st_mode) else max(1, entry.facts.st_nlink)
            total += entry.facts.st_blocks * 512 / names
        return round(total)
    return None
