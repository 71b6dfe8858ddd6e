"""Downloading one of the bundle's archives, verifying it, and unpacking it."""

import asyncio
import contextlib
import hashlib
import shutil
import tarfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path

from nodemesh.agent.linux.programs import HostError
from nodemesh.files import sync_path
from nodemesh.protocol.bundles import Archive

Download = Callable[[str], AsyncGenerator[bytes, None]]

_SPARE_BYTES = 20_000_000
_REBUILD = "build the operator's image again"


@contextlib.asynccontextmanager
async def workspace(folder: Path) -> AsyncIterator[None]:
    """An empty folder, for as long as the block lasts. A power cut may have left the last one."""
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    try:
        await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
        yield
    finally:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def fetch(download: Download, archive: Archive, work: Path) -> Path:
    """Return the folder inside `work` that holds the archive's files."""
    packed, folder = work / "archive", work / archive.file.removesuffix(".tar.gz")
    _require_room(work, archive)
    try:
        await _save(download(archive.file), packed, archive)
        await asyncio.to_thread(_unpack, packed, folder)
    except OSError as error:
        raise HostError(f"cannot write in {work.parent}: {error.strerror or error}") from None
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise HostError(f"cannot unpack {archive.file}: {error}; {_REBUILD}") from None
    return folder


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
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > archive.size:
                    break
    if digest.hexdigest() != archive.sha256:
        raise HostError(
            f"the gateway's {archive.file} is damaged, as its checksum shows; {_REBUILD}"
        )


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as members:
        members.extractall(folder, filter="data")
    archive.unlink()
    for path in (folder, *folder.rglob("*")):  # After a power cut, a folder is whole or absent.
        sync_path(path)
