"""The last program of each workload, for when the operator can no longer say what it is.

That happens when one of its Secrets is deleted. The files are root's alone, as the agent's state
is, and go with their workload.
"""

from pathlib import Path

from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.protocol.codec import Value
from nodemesh.protocol.programs import Program
from nodemesh.protocol.services import Workload

FORMAT_VERSION = 1


class Remembered(Value):
    version: int
    program: Program


def _folder(state: Path) -> Path:
    return state / "programs"


def keys(state: Path) -> set[str]:
    return {file.stem for file in _folder(state).glob("[!.]*.json")}


def read(state: Path, key: str) -> Remembered | None:
    loss = "its program is known again once its Secrets are available"
    return versioned_files.salvage(_folder(state) / f"{key}.json", Remembered, FORMAT_VERSION, loss)


def program(state: Path, key: str, workload: Workload) -> Program | None:
    if workload.program:
        return workload.program
    return found.program if (found := read(state, key)) else None


def keep(state: Path, key: str, workload: Workload) -> None:
    if workload.program:
        entry = Remembered(FORMAT_VERSION, workload.program)
        if read(state, key) != entry:
            versioned_files.write(daemons.private_folder(_folder(state)) / f"{key}.json", entry)


def forget(state: Path, key: str) -> None:
    (folder := _folder(state)).joinpath(f"{key}.json").unlink(missing_ok=True)
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()
