"""Kept volumes on this host's disk: where they are, whether they are whole, and who uses them."""

import contextlib
import fcntl
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nodemesh.agent.linux import daemons, programs, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
DATA, RECORDS = "volumes", "volume-records"  # In the agent's state folder.
LOST_AND_FOUND = "lost+found"
_NAME = "[a-z0-9][-a-z0-9.]{0,62}"


class Record(Value):
    """Lies outside the volumes' folder, so that it is still there when their disk is not."""

    version: int
    user: int | None = None  # The user who was last given its files.
    disk: str | None = None  # The mount point of its disk, unless that is the state folder's.


def run(program: str, *arguments: str | Path) -> None:
    """Run a program that works through a whole volume, for as long as that takes."""
    command = [programs.locate(program), *arguments]
    done = subprocess.run(command, capture_output=True, env={"LC_ALL": "C"}, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n")[0]
        raise HostError(one_line(said, 300) or f"{program} was killed")


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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

    def remember(self, user: int | None) -> None:
        record = Record(FORMAT_VERSION, user, self.disk(mount_points()))
        if record != self.record():
            daemons.private_folder(self.record_file.parent)
            versioned_files.write(self.record_file, record)
            sync_folder(self.folder)

    def disk(self, points: set[Path]) -> str | None:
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
            sync_folder(place.parent)

    def disk_problem(self) -> str | None:
        """Why what is at its place now is not the volume, since a disk went or came."""
        points, record = mount_points(), self.record()
        if record is None:
            return self._absent_shared_disk(points)
        if record.disk == self.disk(points):
            return None
        accept = f"if that is as you want it, delete {self.record_file}"
        if record.disk and Path(record.disk) not in points:
            return (
                f"the volume {self} is on a disk that is not mounted at {record.disk}; mount it. "
                f"If you moved the data off that disk, delete {self.record_file}"
            )
        if self.is_empty():
            return (
                f"the volume {self} is now on another disk, at {self.disk(points) or self.path}, "
                f"where it is empty; copy its data there, or {accept}"
            )
        return None

    def _absent_shared_disk(self, points: set[Path]) -> str | None:
        """A new volume belongs on the disk that holds its neighbours."""
        for other in find(self.folder):
            disk = record.disk if (record := other.record()) else None
            if disk and Path(disk) not in points and self.path.resolve().is_relative_to(disk):
                return (
                    f"the volume {self} belongs on a disk that is not mounted at {disk}; mount it"
                )
        return None

    def problem(self, *, expected: bool = False) -> str | None:
        """Why it cannot be used. `expected` means that the cluster knows this host to have it."""
        if problem := self.disk_problem():
            return problem
        if (expected or self.record_file.exists()) and not self.path.is_dir():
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
    def locked(self, activity: str, *, shared: bool = False) -> Iterator[None]:
        """Keep others from starting on it or changing it. They are told of the `activity`."""
        with (daemons.private_folder(_run_folder("locks")) / self.file_name).open("a+") as file:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                raise BusyError(f"the volume {self} is being {file.read() or 'changed'}") from None
            if activity:
                file.truncate(0)
                file.write(activity)
                file.flush()
            yield


class BusyError(HostError):
    """Something else has locked the volume for a while."""


def find(folder: Path) -> list[Volume]:
    """The volumes that are on the disk, and those that ought to be."""
    names = {f"{p.parent.name}_{p.name}" for p in (folder / DATA).glob("*/*") if p.is_dir()}
    names |= {path.stem for path in (folder / RECORDS).glob("*.json")}
    valid = (name for name in names if re.fullmatch(f"{_NAME}_{_NAME}", name))
    return sorted(Volume(folder, *name.split("_")) for name in valid)
