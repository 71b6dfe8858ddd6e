"""Fetching Caddy, etcd, BIRD and Podman from the gateway, when a bundled agent first needs each."""

import asyncio
import hashlib
import logging
import os
import shutil
import tarfile
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path

from nodemesh.agent.install import bundle, installation
from nodemesh.agent.install.bundle import Bundle
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import NodemeshError
from nodemesh.protocol.bundles import Archive

log = logging.getLogger(__name__)

Download = Callable[[str], AsyncGenerator[bytes, None]]

# A slower download goes on in the background, so that the operator gets its answer in time.
_WAIT_SECONDS = 30
_SPARE_BYTES = 20_000_000
# An etcd member may still need the copy before the newest for its data.
_COPIES_KEPT = 2


class StillFetchingError(HostError):
    """Nothing has gone wrong, but the download is slow."""


class Engines:
    def __init__(self, download: Download | None = None) -> None:
        self.on_arrival: Callable[[], None] = lambda: None
        self._download = download
        self._fetching: dict[str, asyncio.Task[str | None]] = {}

    async def provide(self, name: str) -> None:
        """Have the part on this host. If it cannot be fetched, another copy of it may do."""
        own = bundle.own()
        if own is None or self._download is None or own.part_folder(name).exists():
            return
        if name not in self._fetching or self._fetching[name].done():
            self._fetching[name] = asyncio.create_task(self._fetch(own, name, self._download))
        task = self._fetching[name]
        await asyncio.wait([task], timeout=_WAIT_SECONDS)
        obstacle = task.result() if task.done() else f"{name} is still being downloaded"
        if obstacle and not programs.installed(name):
            raise (HostError if task.done() else StillFetchingError)(obstacle)
        if obstacle:
            log.warning("%s; using %s for now", obstacle, programs.locate(name))

    async def _fetch(self, own: Bundle, name: str, download: Download) -> str | None:
        """Return what went wrong, if anything did."""
        archive, work = own.manifest.parts[name], own.parts_folder / f".{name}"
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(parents=True)
            _require_room(work, archive)
            await _save(download(archive.file), work / "archive", archive)
            await asyncio.to_thread(_unpack, work / "archive", work / "part")
            (work / "part").rename(own.part_folder(name))
        except (NodemeshError, OSError) as error:
            return f"cannot fetch {name}: {error}"
        finally:
            shutil.rmtree(work, ignore_errors=True)
        log.info("fetched %s", archive.file)
        installation.remove_unused(own.copies_of(name)[_COPIES_KEPT:])
        self.on_arrival()
        return None


def _require_room(folder: Path, archive: Archive) -> None:
    free = shutil.disk_usage(folder).free
    needed = archive.size + archive.unpacked_size + _SPARE_BYTES
    if free < needed:
        raise HostError(
            f"{folder.parent} has {free / 1e6:.0f} MB free and needs {needed / 1e6:.0f} MB; "
            "make room"
        )


async def _save(chunks: AsyncGenerator[bytes, None], path: Path, archive: Archive) -> None:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        async with aclosing(chunks):
            async for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > archive.size:
                    break
    if digest.hexdigest() != archive.sha256:
        raise HostError(
            f"the gateway's {archive.file} is not the file that this agent was built with; "
            "build the operator's image again"
        )


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as members:
        members.extractall(folder, filter="data")
    for path in (folder, *folder.rglob("*")):  # After a power cut, a part is whole or absent.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
