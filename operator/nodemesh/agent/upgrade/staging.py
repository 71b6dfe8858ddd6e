"""Putting a release beside the running one, with the parts that this host uses."""

import asyncio
import random
from pathlib import Path

from nodemesh.agent.connection.gateway import BusyError
from nodemesh.agent.install import archives, bundle, engines, installation
from nodemesh.agent.install.archives import Download
from nodemesh.agent.install.bundle import Bundle
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import NodemeshError
from nodemesh.files import sync_path
from nodemesh.protocol.bundles import Archive

_WORK = installation.HOME / "download"
_TURNS, _TURN_SECONDS = 360, 5


async def stage(own: Bundle, base: Archive, download: Download) -> None:
    """Nothing is put in place until all is verified. The caller holds the installation's lock."""
    release = installation.release_folder(base.short_hash)
    unpacked: dict[Path, Path] = {}  # By the place that each is for.
    async with archives.workspace(_WORK):
        if not release.exists():
            unpacked[release] = await _fetch_in_turn(download, base)
        new = _check(own, unpacked.get(release, release))
        used = [name for name in new.manifest.parts if own.copies_of(name)]
        for name in used:
            if not (place := own.parts_folder / new.part_folder(name).name).exists():
                unpacked[place] = await _fetch_in_turn(download, new.manifest.parts[name])
        for place, folder in unpacked.items():
            folder.rename(place)
            sync_path(place.parent)
    for name in own.manifest.parts:
        await asyncio.to_thread(engines.prune, own, name)


def _check(own: Bundle, root: Path) -> Bundle:
    try:
        new = bundle.read(root)
    except (NodemeshError, OSError) as error:
        raise HostError(
            f"this agent cannot read the bundle's manifest ({error}); {installation.BY_HAND}"
        ) from None
    if new.manifest.architecture != own.manifest.architecture:
        raise HostError(
            f"the bundle is for {new.manifest.architecture}, and this host is "
            f"{own.manifest.architecture}; build the operator's image again"
        )
    return new


async def _fetch_in_turn(download: Download, archive: Archive) -> Path:
    """More hosts may be upgraded at once than the gateway serves at once."""
    for _ in range(_TURNS):
        try:
            return await archives.fetch(download, archive, _WORK)
        except BusyError:
            await asyncio.sleep(_TURN_SECONDS * random.uniform(0.5, 1.5))
    raise BusyError("the gateway stayed busy with other hosts' downloads")
