"""The record of the last upgrade, which the old agent, the guard and the new agent all read."""

from pathlib import Path

from msgspec.structs import replace

from nodemesh.agent.install import installation
from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.errors import one_line
from nodemesh.protocol.codec import Value
from nodemesh.protocol.upgrades import Attempt, Stage

FORMAT_VERSION = 1
FOLDER = Path("/var/lib/nodemesh/upgrade")
_FILE = FOLDER / "record.json"
INSTALLED_BY_HAND = "a release was installed by hand meanwhile"


class Record(Value):
    """The old agent writes it until the stage is `trying`, and then the holder of the lock."""

    version: int
    attempt: Attempt
    old_bundle: str
    timeout: int
    gateway: str
    begun: bool = False  # The guard may have stopped the old agent.

    @property
    def old_release(self) -> Path:
        return installation.release_folder(self.old_bundle)

    @property
    def new_release(self) -> Path:
        return installation.release_folder(self.attempt.bundle)

    def at(self, stage: Stage, message: str = "", output: str = "") -> "Record":
        attempt = replace(self.attempt, stage=stage, message=one_line(message), output=output)
        return replace(self, attempt=attempt)


def read() -> Record | None:
    return versioned_files.salvage(_FILE, Record, FORMAT_VERSION, "the last upgrade is forgotten")


def write(record: Record) -> None:
    daemons.private_folder(FOLDER)
    versioned_files.write(_FILE, record)
