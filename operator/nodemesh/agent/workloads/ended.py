"""The logs of instances and jobs that were removed. They lie in memory, so few are kept."""

import contextlib
import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

from nodemesh.agent.linux import daemons, log_writer, versioned_files
from nodemesh.agent.workloads.records import JOB
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
FOLDER = daemons.RUN_FOLDER / "ended"
KEPT_FOR = timedelta(hours=24)
MOST_OF_A_SERVICE, MOST = 3, 16


class Ended(Value):
    version: int
    service: str
    key: str
    job: bool
    time: datetime
    last_exit: str


def _newest_first() -> list[tuple[Path, Ended]]:
    found = []
    for folder in FOLDER.glob("*"):
        loss = "its log is no longer listed"
        if entry := versioned_files.salvage(folder / "ended.json", Ended, FORMAT_VERSION, loss):
            found.append((folder, entry))
    return sorted(found, key=lambda pair: pair[1].time, reverse=True)


def ended(service: str) -> list[Ended]:
    """The newest comes last."""
    return [entry for _, entry in reversed(_newest_first()) if entry.service == service]


def move_log(source: Path, target: Path) -> None:
    """A cursor stays valid, since it names a file by its inode."""
    for file in log_writer.FILES:
        with contextlib.suppress(FileNotFoundError):
            (source / file).replace(target / file)


def keep(name: str, service: str, last_exit: str, log_folder: Path) -> None:
    forget(name)
    key, now = name.partition("-")[2], datetime.now(UTC)
    entry = Ended(FORMAT_VERSION, service, key, name.startswith(JOB), now, last_exit)
    with contextlib.suppress(OSError):  # /run is full.
        move_log(log_folder, daemons.private_folder(FOLDER / name))
        versioned_files.write(FOLDER / name / "ended.json", entry)
    prune()


def prune() -> None:
    kept: set[str] = set()
    counts, oldest = Counter[str](), datetime.now(UTC) - KEPT_FOR
    for folder, entry in _newest_first():
        counts[entry.service] += 1
        if entry.time > oldest and counts[entry.service] <= MOST_OF_A_SERVICE and len(kept) < MOST:
            kept.add(folder.name)
    for folder in FOLDER.glob("*"):
        if folder.name not in kept:
            forget(folder.name)


def forget(name: str = "") -> None:
    """With no name, forget them all."""
    shutil.rmtree(FOLDER / name, ignore_errors=True)
