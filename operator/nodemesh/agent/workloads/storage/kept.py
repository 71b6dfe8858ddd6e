"""Kept volumes on this host's disk: where they are, whether they are whole, and who uses them."""

import contextlib
import fcntl
import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nodemesh.agent.linux import daemons, programs, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.files import sync_path
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
DATA, RECORDS = "volumes", "volume-records"  # In the agent's state folder.
LOST_AND_FOUND = "lost+found"
_LOCK_SECONDS = 1
_NAME = "[a-z0-9][-a-z0-9.]{0,62}"


class BusyError(HostError):
    """Something else has locked the volume for a while."""


class Record(Value):
    """Lies outside the volumes' folder, so that it is still there when their disk is not."""

    version: int
    user: int | None = None  # The user who was last given its files.
    disk: str | None = None  # The mount point of its disk, unless that is the state folder's.
    unfinished: bool = False  # It is being filled or emptied in place, so it is not whole.


def run(program: str, *arguments: str | Path) -> None:
    """Run a program that works through a whole volume, for as long as that takes."""
    command = [programs.locate(program), *arguments]
    done = subprocess.run(command, capture_output=True, env={"LC_ALL": "C"}, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        raise HostError(one_line(said, 300) or f"{program} was killed")


def mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)
    plain = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), name) for name in escaped)
    return {Path(os.fsdecode(name)) for name in plain}


def _mount_point(path: Path, points: set[Path]) -> Path:
    real = path.resolve()
    return next((place for place in (real, *real.parents) if place in points), Path("/"))


def claims_of(name: str) -> Path:
    """The folder in which the workload of this name has a file for each volume that it uses."""
    return _run_folder("claims") / name


def claimants() -> list[str]:
    return sorted(path.name for path in _run_folder("claims").glob("*"))


def _run_folder(name: str) -> Path:
    return daemons.RUN_FOLDER / "volumes" / name


@dataclass(frozen=True, order=True)
class Volume:
    folder: Path  # The agent's state folder.
    service: str
    name: str

    def __str__(self) -> str:
        return f"{self.service}/{self.name}"

    @property
    def path(self) -> Path:
        return self.folder / DATA / self.service / self.name

    @property
    def file_name(self) -> str:
        return f"{self.service}_{self.name}"

    @property
    def record_file(self) -> Path:
        return self.folder / RECORDS / f"{self.file_name}.json"

    def record(self) -> Record | None:
        loss = "it is not known which disk the volume belongs on"
        return versioned_files.salvage(self.record_file, Record, FORMAT_VERSION, loss)

    def remember(self, user: int | None, *, unfinished: bool = False) -> None:
        record = Record(FORMAT_VERSION, user, self.disk(), unfinished)
        if record != self.record():
            daemons.private_folder(self.record_file.parent)
            versioned_files.write(self.record_file, record)
            sync_path(self.folder)

    def forget(self) -> None:
        if self.record_file.exists():
            self.record_file.unlink()
            sync_path(self.record_file.parent)

    def disk(self) -> str | None:
        points = mount_points()
        point = _mount_point(self.path, points)
        return None if point == _mount_point(self.folder, points) else str(point)

    def is_empty(self) -> bool:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            return all(entry.name == LOST_AND_FOUND for entry in entries)
        return True

    def make_parents(self) -> None:
        """Only root may pass through them. A workload sees its volume by a bind mount."""
        for place in (self.folder / DATA, self.path.parent):
            place.mkdir(mode=0o700, exist_ok=True)
            facts = place.stat()
            if facts.st_mode & 0o077 or facts.st_uid != os.geteuid():
                os.chown(place, os.geteuid(), -1)
                place.chmod(0o700)
            sync_path(place.parent)

    def absent_disk(self) -> str | None:
        """The mount point of the disk that it belongs on, if nothing is mounted there."""
        points = mount_points()
        if record := self.record():
            return record.disk if record.disk and Path(record.disk) not in points else None
        # A new volume belongs on the disk that holds its neighbours.
        disks = (r.disk for other in recorded(self.folder) if (r := other.record()) and r.disk)
        above = (disk for disk in disks if self.path.resolve().is_relative_to(disk))
        return next((disk for disk in above if Path(disk) not in points), None)

    def is_blank(self) -> bool:
        """Whether its place is missing, or is an empty folder or disk that no program has used."""
        if not self.is_empty():
            return False
        record = self.record()
        if record is None or not self.path.exists():
            return True
        return self.path.stat().st_uid == 0 or record.disk != self.disk()

    def problem(self, *, expected: bool = False) -> str | None:
        """Why it cannot be used. `expected` means that the cluster knows this host to have it."""
        if disk := self.absent_disk():
            moved = f"; or, if you moved its data off that disk, delete {self.record_file}"
            return (
                f"the volume {self} belongs on a disk that is not mounted at {disk}; mount it"
                + (moved if self.record_file.exists() else "")
            )
        record = self.record()
        if record and record.unfinished:
            return (
                f"the volume {self} was cut short while it was filled or deleted; run "
                "`nodemesh volume import` or `nodemesh volume delete` again"
            )
        if (expected or record) and self.is_blank():
            return (
                f"the volume {self} is missing from {self.path}, and no empty one takes its "
                "place; mount its disk, restore it with `nodemesh volume import`, or give it up "
                "with `nodemesh volume delete`"
            )
        return None

    def users(self) -> list[str]:
        """The workloads that were given it, and have not released it."""
        return [name for name in claimants() if (claims_of(name) / self.file_name).exists()]

    def claim(self, name: str) -> None:
        (daemons.private_folder(claims_of(name)) / self.file_name).touch()

    @contextlib.contextmanager
    def locked(self, activity: str = "", *, shared: bool = False) -> Iterator[None]:
        """Keep others from importing or deleting it, and unless `shared`, from starting on it.

        Those who are refused are told of the `activity`.
        """
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
        # Others take the shared lock for a moment, whenever they look at the volume.
        deadline = time.monotonic() + (0 if shared else _LOCK_SECONDS)
        with self._lock_file("use").open("a+") as file:
            while not _lock(file.fileno(), mode):
                if time.monotonic() >= deadline:
                    file.seek(0)
                    raise BusyError(f"the volume {self} is being {file.read() or 'read'}")
                time.sleep(0.02)
            try:
                if activity:
                    file.truncate(0)
                    print(activity, end="", file=file, flush=True)
                yield
            finally:
                if activity:
                    file.truncate(0)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Workloads that start on it at the same time take turns."""
        with self.locked(shared=True), self._lock_file("start").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _lock_file(self, purpose: str) -> Path:
        return daemons.private_folder(_run_folder("locks")) / f"{self.file_name}.{purpose}"


def _lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        return False
    return True


def _named(folder: Path, file_names: Iterable[str]) -> list[Volume]:
    valid = (name for name in file_names if re.fullmatch(f"{_NAME}_{_NAME}", name))
    return sorted(Volume(folder, *name.split("_")) for name in valid)


def recorded(folder: Path) -> list[Volume]:
    """The volumes that this host ought to have. It touches none of their disks."""
    return _named(folder, (path.stem for path in (folder / RECORDS).glob("*.json")))


def on_disk(folder: Path) -> list[Volume]:
    """The volumes that have files, also those that an admin has put there."""
    places = (path for path in (folder / DATA).glob("*/*") if path.is_dir())
    found = _named(folder, (f"{place.parent.name}_{place.name}" for place in places))
    return [volume for volume in found if not volume.is_empty()]
