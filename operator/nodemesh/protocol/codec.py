"""Encodes and decodes frozen values as JSON, for the wire and for the disk."""

import hashlib
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network
from typing import Any, TypeVar, dataclass_transform

import msgspec

from nodemesh.errors import NodemeshError, one_line

T = TypeVar("T")


@dataclass_transform(frozen_default=True)  # Subclasses inherit `frozen`; this tells mypy.
class Value(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Fields at their default are not written, so a default can never be changed."""


class MalformedError(NodemeshError):
    pass


def _encode_address(value: Any) -> str:
    if not isinstance(value, IPv4Address | IPv4Network):
        raise TypeError(f"cannot encode {type(value).__name__}")
    return str(value)


@lru_cache(maxsize=4096)  # Each revision repeats nearly all of the last one's addresses.
def _parse_address(kind: type, text: str) -> Any:
    return kind(text)


def _decode_address(kind: type, value: Any) -> Any:
    if not isinstance(value, str):
        raise TypeError(f"expected {kind.__name__} as a string")
    return _parse_address(kind, value)


def encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=_encode_address, order="deterministic")


def digest(value: Any, length: int = 32) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:length]


def decode(data: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=_decode_address)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise MalformedError(one_line(str(error), 200)) from None


def to_document(value: Value) -> dict[str, Any]:
    return decode(encode(value), dict[str, Any])


def from_document(document: dict[str, Any], kind: type[T]) -> T:
    return decode(encode(document), kind)


class Versioned(Value):
    version: int


def decode_stored(data: bytes | str, kind: type[T], version: int) -> T:
    """Decode a stored format, refusing one that a later release wrote."""
    found = decode(data, Versioned).version
    if found > version:
        raise NewerFormatError(
            f"it has format version {found}, and this release reads up to {version}; "
            "run the newer nodemesh again"
        )
    return decode(data, kind)


class NewerFormatError(NodemeshError):
    pass
