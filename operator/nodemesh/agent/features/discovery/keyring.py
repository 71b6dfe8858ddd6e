"""Serf's keyring: the file that it starts with, and which keys the running process has.

Serf's own listing adds up all members and leaves out which key is in use. So the process is asked
as a peer would ask it, by an encrypted message to its gossip port.
"""

import asyncio
import base64
import contextlib
import os
import shutil
from ipaddress import IPv4Address
from typing import NamedTuple

import msgpack
import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from nodemesh.agent.linux import daemons
from nodemesh.agent.linux.programs import HostError
from nodemesh.files import write_atomically
from nodemesh.protocol.keys import KeyOrder
from nodemesh.protocol.mesh import GOSSIP_PORT
from nodemesh.protocol.services import user_id

FILE = daemons.RUN_FOLDER / "gossip" / "keyring.json"
_TIMEOUT = 5
# A message on a stream has a header, which holds its type and length, a version and a nonce.
_ENCRYPTED, _VERSION = b"\x0a", b"\x01"
_HEADER_SIZE, _NONCE_SIZE, _TAG_SIZE = 5, 12, 16
_PING = b"\x00" + msgpack.packb({"SeqNo": 0})
# Serf does not answer this, unless to say that it cannot decrypt it.
_EMPTY_MESSAGE = b"\x08" + msgpack.packb({"UserMsgLen": 0})


class Held(NamedTuple):
    """What Serf has of the keys that an order names."""

    accepted: list[str]
    in_use: str | None

    def meets(self, order: KeyOrder) -> bool:
        used = [order.newest] if order.in_use else order.trusted
        return order.is_met_by(self.accepted) and self.in_use in used

    def can_follow(self, order: KeyOrder) -> bool:
        """Whether it is at most one stage behind. Otherwise it is out of the gossip already."""
        if order.in_use and order.newest not in self.accepted:
            return False
        return self.in_use in (order.newest, order.previous or order.retired or order.newest)


def write(order: KeyOrder, user: str) -> None:
    daemons.private_folder(FILE.parent, user)
    write_atomically(FILE, msgspec.json.encode(order.trusted), owner=user_id(user))


def delete() -> None:
    shutil.rmtree(FILE.parent, ignore_errors=True)


async def held(address: IPv4Address, order: KeyOrder) -> Held:
    named = filter(None, (order.newest, order.previous, order.retired))
    accepted = [key for key in named if not await _send(address, key, _EMPTY_MESSAGE)]
    answer = await _send(address, accepted[0], _PING) if accepted else b""
    return Held(accepted, next((key for key in accepted if _decrypts(key, answer)), None))


async def _send(address: IPv4Address, key: str, message: bytes) -> bytes:
    nonce = os.urandom(_NONCE_SIZE)
    header = _ENCRYPTED + (len(_VERSION + nonce + message) + _TAG_SIZE).to_bytes(4)
    sealed = AESGCM(base64.b64decode(key)).encrypt(nonce, message, header)
    try:
        async with asyncio.timeout(_TIMEOUT):
            reader, writer = await asyncio.open_connection(str(address), GOSSIP_PORT)
            with contextlib.closing(writer):
                writer.write(header + _VERSION + nonce + sealed)
                return await reader.read()
    except OSError as error:
        raise HostError(f"Serf's gossip port does not answer: {error!r}") from None


def _decrypts(key: str, answer: bytes) -> bool:
    header, body = answer[:_HEADER_SIZE], answer[_HEADER_SIZE + len(_VERSION) :]
    try:
        AESGCM(base64.b64decode(key)).decrypt(body[:_NONCE_SIZE], body[_NONCE_SIZE:], header)
    except (InvalidTag, ValueError):
        return False
    return True
