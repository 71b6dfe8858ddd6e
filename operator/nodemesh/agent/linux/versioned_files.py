"""The versioned files in the agent's folders."""

import logging
from pathlib import Path
from typing import TypeVar

from nodemesh.agent.linux.programs import HostError
from nodemesh.files import write_atomically
from nodemesh.protocol import codec

log = logging.getLogger(__name__)

T = TypeVar("T")


def write(path: Path, record: codec.Value) -> None:
    write_atomically(path, codec.encode(record))


def read(path: Path, kind: type[T], version: int) -> T | None:
    """None if it is missing. A later release's file stops the agent, and so is never replaced."""
    try:
        return codec.decode_stored(path.read_bytes(), kind, version)
    except FileNotFoundError:
        return None
    except codec.NewerFormatError as error:
        raise HostError(f"cannot read {path}: {error}") from None


def salvage(path: Path, kind: type[T], version: int, loss: str) -> T | None:
    """Like `read`, but a damaged file counts as missing. `loss` says what follows from that."""
    try:
        return read(path, kind, version)
    except codec.MalformedError as error:
        log.error("%s is damaged (%s); %s", path, error, loss)
        return None
