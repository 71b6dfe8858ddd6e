"""How a certificate names the host that holds it, and whose certificates a host is to refuse.

A holder is one machine during one membership. All of its certificates name it, so one entry in a
list revokes them all, however often they were renewed.
"""

from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value

Holder = Annotated[str, Meta(pattern=r"\A[0-9a-f]{24}\Z")]

# The steps `quorum` and `mtls` refuse revoked certificates from this version on.
REVOKING_VERSION = 2
# etcd can demand one name of every certificate, and those that name their holder all have this
# one. It is an address so that etcd never looks it up, and one that no packet comes from.
QUORUM_NAME = "0.0.0.0"


def holder_name(holder: str) -> str:
    return f"holder-{holder}.nodemesh.invalid"


def quorum_serial(holder: str) -> int:
    """etcd revokes by serial number alone, so a holder's certificates for it all have this one."""
    return int(holder, 16)


class Revoked(Value):
    holders: tuple[Holder, ...] = ()
    unnamed: bool = False  # Also refuse what names no holder, as release 0.1 issued it.
