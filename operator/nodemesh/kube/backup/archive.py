"""The backup's file: JSON, encrypted with a passphrase in the format of age."""

from datetime import datetime
from pathlib import Path
from typing import Any

import pyrage

from nodemesh.errors import NodemeshError, one_line
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
_AGE = b"age-encryption.org/"
_WRONG_PASSPHRASE = "Decryption failed"
_TOO_SLOW = "Excessive work"
# The library times the machine for a moment, and refuses if it seems too slow for the passphrase.
_TIMINGS = 10


class Backup(Value):
    """Kubernetes objects. Records and keys name no namespace, so they fit any operator's."""

    version: int
    release: str
    taken: datetime
    authority: dict[str, Any]
    keyrings: tuple[dict[str, Any], ...] = ()
    records: tuple[dict[str, Any], ...] = ()
    nodes: tuple[dict[str, Any], ...] = ()
    gateway: str | None = None  # The URL that hosts were told, if the operator knew it.


def encrypt(backup: Backup, passphrase: str) -> bytes:
    data: bytes = pyrage.passphrase.encrypt(codec.encode(backup), passphrase)
    if len(data) > MAX_BYTES:
        raise NodemeshError(f"the backup would be larger than the limit of {MAX_BYTES >> 20} MiB")
    return data


def read(file: Path) -> bytes:
    """Refuse what is plainly no backup, before anyone is asked for a passphrase."""
    with file.open("rb") as source:
        data = source.read(MAX_BYTES + 1)
    if not data.startswith(_AGE) or len(data) > MAX_BYTES:
        raise NodemeshError(f"{file} is not a file that `nodemesh backup` made")
    return data


def decrypt(data: bytes, passphrase: str, file: Path) -> Backup:
    try:
        return codec.decode_stored(_plain(data, passphrase, file), Backup, FORMAT_VERSION)
    except codec.NewerFormatError as error:
        raise NodemeshError(f"cannot read {file}: {error}") from None
    except codec.MalformedError:
        raise NodemeshError(f"{file} is not a file that `nodemesh backup` made") from None


def _plain(data: bytes, passphrase: str, file: Path) -> bytes:
    for _ in range(_TIMINGS):
        try:
            return bytes(pyrage.passphrase.decrypt(data, passphrase))
        except pyrage.DecryptError as error:
            cause = one_line(str(error))
        if cause == _WRONG_PASSPHRASE:
            raise NodemeshError(f"the passphrase is wrong, or the start of {file} is damaged")
        if not cause.startswith(_TOO_SLOW):
            raise NodemeshError(f"{file} is damaged or cut short ({cause}); use another copy")
    raise NodemeshError(f"decrypting {file} would take too long here; use a faster machine")
