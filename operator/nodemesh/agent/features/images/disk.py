"""The part of the disk that no pull may take, since volumes and the agent's state need it."""

import os
from dataclasses import dataclass

from nodemesh.agent.features.images.names import Reference
from nodemesh.agent.workloads.engines import podman

# A tenth of the disk is kept free, but no more than this.
_MOST_BYTES, _MOST_FILES = 2_000_000_000, 100_000
# Looking up a tag whose image is already here writes less than this, and so always works.
_FEW_BYTES, _FEW_FILES = 2_000_000, 100


@dataclass(frozen=True)
class Room:
    free_bytes: int
    reserved_bytes: int
    free_files: int
    reserved_files: int  # Zero on a file system that has no such limit.

    @classmethod
    def now(cls) -> "Room":
        disk = os.statvfs(podman.FOLDER if podman.FOLDER.exists() else podman.FOLDER.parent)
        return cls(
            disk.f_bavail * disk.f_frsize,
            min(disk.f_blocks * disk.f_frsize // 10, _MOST_BYTES),
            disk.f_favail,
            min(disk.f_files // 10, _MOST_FILES),
        )

    @property
    def is_short(self) -> bool:
        return self.free_bytes < self.reserved_bytes or self.free_files < self.reserved_files

    def is_less_than(self, other: "Room") -> bool:
        return (
            self.free_bytes < other.free_bytes - _FEW_BYTES
            or self.free_files < other.free_files - _FEW_FILES
        )

    def refusal(self, reference: Reference) -> str:
        inodes = f" and {self.free_files} inodes" if self.reserved_files else ""
        return (
            f"the disk is too full for {reference}: it has {self.free_bytes / 1e6:.0f} MB{inodes} "
            f"free, and {self.reserved_bytes / 1e6:.0f} MB are kept for volumes and the agent; "
            "make room in /var/lib/nodemesh"
        )
