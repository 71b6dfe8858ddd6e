"""The releases under /opt/nodemesh, and the links that choose among them."""

import contextlib
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from nodemesh.files import write_atomically

HOME = Path("/opt/nodemesh")
COMMAND = Path("/usr/local/bin/nodemesh")
_CURRENT, _PREVIOUS = HOME / "current", HOME / "previous"
_CURRENT_PYTHON = _CURRENT / "bin/python"


def current() -> Path | None:
    return _CURRENT.resolve() if _CURRENT.exists() else None


def python() -> str:
    """This Python, by the path that follows upgrades if it has one."""
    is_current = Path(sys.executable).parents[1].resolve() == current()
    return str(_CURRENT_PYTHON) if is_current else sys.executable


def switch_to(release: Path | None) -> None:
    if release:
        _link(_CURRENT, HOME / release.name)
    else:
        _CURRENT.unlink(missing_ok=True)


def settle(replaced: Path | None) -> None:
    """The current release works. Keep the one that it replaced, and remove those before that."""
    if replaced and replaced != current():
        _link(_PREVIOUS, HOME / replaced.name)
    script = f'#!/bin/sh\nexec {_CURRENT_PYTHON} -I -m nodemesh "$@"\n'
    write_atomically(HOME / COMMAND.name, script.encode(), 0o755)
    with contextlib.suppress(OSError):  # Some systems have a read-only /usr.
        _link(COMMAND, HOME / COMMAND.name)
    kept = (_CURRENT.resolve(), _PREVIOUS.resolve())
    remove_unused(release for release in HOME.glob("release.*") if release.resolve() not in kept)


def remove_unused(folders: Iterable[Path]) -> None:
    """A daemon outlives the agent that started it, and may still load files from its folder."""
    for folder in folders:
        if not _is_in_use(folder):
            # Rename it first, so that a half-deleted folder is never taken for a whole one.
            renamed = folder.with_name(".removed")
            shutil.rmtree(renamed, ignore_errors=True)
            shutil.rmtree(folder.rename(renamed), ignore_errors=True)


def _is_in_use(folder: Path) -> bool:
    prefix = f" {folder.resolve()}/".encode()
    for mappings in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):
            if prefix in mappings.read_bytes():
                return True
    return False


def _link(path: Path, target: Path) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
