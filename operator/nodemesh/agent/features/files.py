"""The generated files in /etc/nodemesh."""

import contextlib
from pathlib import Path

from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.files import write_atomically
from nodemesh.protocol import steps
from nodemesh.protocol.documents import CONFIG_FILE, ETCDCTL_FILE
from nodemesh.protocol.mesh import Assignment

_FOLDER = Path("/etc/nodemesh")
# No other name is ever written or deleted: the folder also holds the user's own files.
_OURS = (CONFIG_FILE, ETCDCTL_FILE)
_MODE = 0o600


def _differs(name: str, wanted: Assignment) -> bool:
    path, text = _FOLDER / name, wanted.mesh.private.files.get(name)
    with contextlib.suppress(FileNotFoundError):
        return path.read_text(errors="replace") != text or path.stat().st_mode & 0o777 != _MODE
    return text is not None


class Files(Subsystem):
    name = steps.FILES

    async def observe(self, wanted: Assignment) -> Observation:
        return Observation(
            [f"{_FOLDER / name} differs" for name in _OURS if _differs(name, wanted)]
        )

    async def apply(self, wanted: Assignment) -> None:
        _FOLDER.mkdir(mode=0o700, exist_ok=True)
        for name in _OURS:
            if (text := wanted.mesh.private.files.get(name)) is None:
                (_FOLDER / name).unlink(missing_ok=True)
            elif _differs(name, wanted):
                write_atomically(_FOLDER / name, text.encode(), _MODE)

    async def remove(self) -> str:
        for name in _OURS:
            (_FOLDER / name).unlink(missing_ok=True)
        return "the generated files are deleted"
