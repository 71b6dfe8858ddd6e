"""Fetching Caddy, etcd, BIRD and Podman from the gateway, when a bundled agent first needs each."""

import asyncio
import logging
from collections.abc import Callable

from nodemesh.agent.install import archives, bundle, installation
from nodemesh.agent.install.archives import Download
from nodemesh.agent.install.bundle import Bundle
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import NodemeshError

log = logging.getLogger(__name__)

# A slower download goes on in the background, so that the operator gets its answer in time.
_WAIT_SECONDS = 30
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
            async with archives.workspace(work):
                (await archives.fetch(download, archive, work)).rename(own.part_folder(name))
        except (NodemeshError, OSError) as error:
            return f"cannot fetch {name}: {error}"
        log.info("fetched %s", archive.file)
        prune(own, name)
        self.on_arrival()
        return None


def prune(own: Bundle, name: str) -> None:
    installation.remove_unused(own.copies_of(name)[_COPIES_KEPT:])
