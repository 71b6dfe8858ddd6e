"""A member's data on disk, and snapshots in transit. Data is set aside, and never deleted."""

import contextlib
import logging
import math
import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value
from nodemesh.protocol.quorum import ETCD_USER, Data, version_numbers
from nodemesh.protocol.services import user_id

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_TRANSFER_LIFETIME = 3600


class Label(Value):
    version: int
    data: Data


class DataFolder:
    """etcd's folder, and beside it a label that says which member of which quorum it is."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "quorum"
        self._label = self._folder / "member.json"
        self._transfers = state / "quorum-transfers"
        self.etcd = self._folder / "etcd"

    @property
    def label(self) -> Data | None:
        with contextlib.suppress(codec.MalformedError):
            if found := versioned_files.read(self._label, Label, FORMAT_VERSION):
                return found.data
        return None

    @property
    def data(self) -> Data | None:
        """The label, if there is a log to go with it."""
        return self.label if any(self.etcd.glob("member/wal/*.wal")) else None

    def size(self) -> int:
        total = 0
        for file in self.etcd.glob("member/snap/*"):
            with contextlib.suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def write_label(self, data: Data) -> None:
        daemons.private_folder(self._folder).chmod(0o711)
        versioned_files.write(self._label, Label(FORMAT_VERSION, data))

    def note_version(self, version: str) -> None:
        """Record that this etcd has the data, or is about to. The record never goes back."""
        label = self.label
        if label and version_numbers(label.etcd or "0") < version_numbers(version):
            self.write_label(replace(label, etcd=version))

    def backup_before(self, series: str) -> Path:
        """Where to keep a snapshot from before the move to this series."""
        # A snapshot that filled the disk would stop the member.
        needed, free = 2 * self.size(), shutil.disk_usage(self._folder).free
        if free < needed:
            raise HostError(
                f"{self._folder} has {free // 2**20} MiB free; "
                f"free {math.ceil((needed - free) / 2**20)} MiB more"
            )
        return self._folder / f"before-{series}.db"

    def give_to_etcd(self, restored: Path | None = None) -> None:
        """Give etcd its folder: an empty one, or the one that was just restored."""
        if restored:
            for path in (restored, *restored.rglob("*")):
                os.chown(path, user_id(ETCD_USER), user_id(ETCD_USER))
            restored.replace(self.etcd)
        daemons.private_folder(self.etcd, ETCD_USER)

    def set_aside(self) -> Path | None:
        if not any(self.etcd.glob("member/*")):
            shutil.rmtree(self._folder, ignore_errors=True)
            return None
        place = self._folder.with_name(f"quorum-aside-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
        self._folder.chmod(0o700)
        self._folder.rename(place)
        log.info("the quorum member's data was set aside in %s", place)
        return place

    def transfer(self, name: str) -> Path:
        for old in self._transfers.glob("*"):
            if old.is_file() and old.stat().st_mtime < time.time() - _TRANSFER_LIFETIME:
                old.unlink()
        return daemons.private_folder(self._transfers) / name

    def drop_transfers(self) -> None:
        shutil.rmtree(self._transfers, ignore_errors=True)
