"""Writing a volume as a tar archive in the pax format, with owners as its program sees them."""

import errno
import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from nodemesh.agent.features.volumes import tree
from nodemesh.agent.features.volumes.tree import Entry
from nodemesh.agent.workloads.storage.provisioning import container_id

BLOCK = tarfile.BLOCKSIZE
CHUNK = 256 * 1024
ATTRIBUTE_KEY, USER_ATTRIBUTES = "SCHILY.xattr.", "user."
# Holes that would give a file more extents than this are written as zeros.
_MOST_EXTENTS = 50_000
_OCTAL_LIMIT = 8**11
_SIZE, _CHECKSUM = slice(124, 136), slice(148, 156)
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}

Extents = list[tuple[int, int]]  # The offset and length of each part that is no hole.


def pack(top: Path, write: Callable[[bytes], None]) -> int:
    """Write whole blocks, and return the number of files. Sockets and devices are left out."""
    pending, files = bytearray(), 0
    # A file with several names, until all have been seen: its first name, and how many remain.
    linked: dict[tuple[int, int], tuple[str, int]] = {}
    for entry in tree.walk(top):
        if stat.S_IFMT(entry.facts.st_mode) not in _TYPES:
            continue
        member = _describe(entry)
        files += not member.isdir()
        if entry.facts.st_nlink > 1 and not member.isdir():
            inode = (entry.facts.st_dev, entry.facts.st_ino)
            first, remaining = linked.pop(inode, (entry.path, entry.facts.st_nlink))
            if remaining > 1:
                linked[inode] = (first, remaining - 1)
            if first != entry.path:
                member.type, member.linkname = tarfile.LNKTYPE, first
        for piece in _file(member, entry) if member.isreg() else [_header(member, 0)]:
            pending += piece
            while len(pending) >= CHUNK:
                write(bytes(pending[:CHUNK]))
                del pending[:CHUNK]
    write(bytes(pending) + bytes(2 * BLOCK))
    return files


def _describe(entry: Entry) -> tarfile.TarInfo:
    member, facts = tarfile.TarInfo(entry.path), entry.facts
    member.type, member.linkname = _TYPES[stat.S_IFMT(facts.st_mode)], entry.target
    member.mode, member.mtime = stat.S_IMODE(facts.st_mode), facts.st_mtime
    member.uid, member.gid = container_id(facts.st_uid), container_id(facts.st_gid)
    member.pax_headers = {} if entry.descriptor is None else dict(_attributes(entry.descriptor))
    return member


def _attributes(descriptor: int) -> Iterator[tuple[str, str]]:
    try:
        for name in os.listxattr(descriptor):
            if name.startswith(USER_ATTRIBUTES) and name.isprintable() and "=" not in name:
                value = os.getxattr(descriptor, name)
                yield ATTRIBUTE_KEY + name, value.decode(errors="surrogateescape")
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENODATA):
            raise


def _header(member: tarfile.TarInfo, size: int) -> bytes:
    """A size of 8 GiB or more is written in base 256, as GNU tar does.

    tarfile would put it in a pax record, which it then misreads for a sparse file.
    """
    member.size = size if size < _OCTAL_LIMIT else 0
    blocks = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    if size < _OCTAL_LIMIT:
        return blocks
    last = bytearray(blocks[-BLOCK:])
    last[_SIZE], last[_CHECKSUM] = b"\x80" + size.to_bytes(11), b" " * 8
    last[_CHECKSUM] = b"%06o\0 " % sum(last)
    return blocks[:-BLOCK] + last


def _file(member: tarfile.TarInfo, entry: Entry) -> Iterator[bytes]:
    assert entry.descriptor is not None
    size, layout = entry.facts.st_size, b""
    extents = _extents(entry.descriptor, size)
    stored = sum(length for _, length in extents)
    if stored < size:  # GNU's sparse format 1.0, in which the extents are listed before the data.
        extents.append((size, 0))
        layout = b"%d\n" % len(extents) + b"".join(b"%d\n%d\n" % extent for extent in extents)
        layout += bytes(-len(layout) % BLOCK)
        sparse = {"major": "1", "minor": "0", "name": member.name, "realsize": str(size)}
        member.pax_headers = {
            **member.pax_headers,
            **{f"GNU.sparse.{key}": value for key, value in sparse.items()},
        }
        member.name = f"./GNUSparseFile.0/{entry.facts.st_ino}"
    yield _header(member, len(layout) + stored) + layout
    for start, length in extents:
        position, end = start, start + length
        while position < end:
            wanted = min(CHUNK, end - position)
            # The header has promised these bytes, also if the file of a live volume has shrunk.
            data = os.pread(entry.descriptor, wanted, position) or bytes(wanted)
            position += len(data)
            yield data
    yield bytes(-stored % BLOCK)


def _extents(descriptor: int, size: int) -> Extents:
    extents: Extents = []
    position, smallest_hole = 0, size // _MOST_EXTENTS
    while position < size:
        try:
            start = os.lseek(descriptor, position, os.SEEK_DATA)
            end = min(size, os.lseek(descriptor, start, os.SEEK_HOLE))
        except OSError as error:
            if error.errno == errno.ENXIO:  # Only a hole follows.
                break
            raise
        if start >= end:
            break
        if extents and start - position <= smallest_hole:
            start = extents.pop()[0]
        extents.append((start, end - start))
        position = end
    return extents
