"""The releases under /opt/nodemesh, and the links that choose among them."""

import contextlib
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from nodemesh.errors import NodemeshError
from nodemesh.files import lock_folder, sync_path, write_atomically

HOME = Path("/opt/nodemesh")
COMMAND = Path("/usr/local/bin/nodemesh")
RELEASE = "release"
BY_HAND = "run the line from `nodemesh node upgrade-command` on the host"
_CURRENT, _PREVIOUS = HOME / "current", HOME / "previous"
_CURRENT_PYTHON = _CURRENT / "bin/python"


class LockedError(NodemeshError):
    """Something else is installing a release."""


def locked() -> contextlib.AbstractContextManager[None]:
    """The join script takes the same lock."""
    return lock_folder(HOME, LockedError(f"the join line or another upgrade is at work in {HOME}"))


def release_folder(short_hash: str) -> Path:
    return HOME / f"{RELEASE}.{short_hash}"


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


def prepare_switch_to(release: Path) -> None:
    """The switch then needs no room on the disk."""
    _draft_link(_CURRENT, HOME / release.name)


def settle(replaced: Path | None) -> None:
    """The current release works. Keep the one that it replaced, and remove those before that."""
    if replaced and replaced.resolve() != current():
        _link(_PREVIOUS, HOME / replaced.name)
    script = f'#!/bin/sh\nexec {_CURRENT_PYTHON} -I -m nodemesh "$@"\n'
    write_atomically(HOME / COMMAND.name, script.encode(), 0o755)
    with contextlib.suppress(OSError):  # Some systems have a read-only /usr.
        _link(COMMAND, HOME / COMMAND.name)
    prune()


def prune(*wanted: Path) -> None:
    """Remove the releases other than these, the current one and the previous one."""
    kept = {release.resolve() for release in (_CURRENT, _PREVIOUS, *wanted)}
    remove_unused(found for found in HOME.glob(f"{RELEASE}.*") if found.resolve() not in kept)


def remove_unused(folders: Iterable[Path]) -> None:
    """A daemon outlives the agent that started it, and may still load files from its folder."""
    for folder in folders:
        if not _is_in_use(folder):
            # Rename it first, so that a half-deleted folder is never taken for a whole one.
            renamed = folder.with_name(".removed")
            shutil.rmtree(renamed, ignore_errors=True)
            shutil.rmtree(folder.rename(renamed), ignore_errors=True)


def _is_in_use(folder: Path) -> bool:
    """A process may also have been told to run a program later, as conmon runs Podman."""
    prefix = f"{folder.resolve()}/".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if any(prefix in (process / file).read_bytes() for file in ("maps", "cmdline")):
                return True
    return False


def _link(path: Path, target: Path) -> None:
    _draft_link(path, target).replace(path)
    sync_path(path.parent)


def _draft_link(path: Path, target: Path) -> Path:
    draft = path.with_name(f".{path.name}.new")
    if not (draft.is_symlink() and draft.readlink() == target):
        draft.unlink(missing_ok=True)
        draft.symlink_to(target)
    return draft
