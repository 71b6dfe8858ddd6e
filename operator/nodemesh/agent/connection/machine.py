"""Telling whether the state folder has been copied to another machine."""

import contextlib
from pathlib import Path

from nodemesh.agent.linux import versioned_files
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
FILE = "machine.json"
_ETHERNET = "1\n"


class _Known(Value):
    version: int
    macs: tuple[str, ...] = ()
    copy_of: str | None = None  # The token of the identity that another host was found to hold.


def macs() -> tuple[list[str], list[str]]:
    """The Ethernet addresses of real devices, and of the others."""
    real: list[str] = []
    virtual: list[str] = []
    for link in sorted(Path("/sys/class/net").glob("*")):
        with contextlib.suppress(OSError):
            if (link / "type").read_text() == _ETHERNET:
                found = real if (link / "device").exists() else virtual
                found.append((link / "address").read_text().strip())
    return real, virtual


def _identifying_macs() -> set[str]:
    """Those of real devices if there are any, since a bridge's may be the same on every copy."""
    real, virtual = macs()
    return set(real or virtual)


class Machine:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        known = versioned_files.salvage(self._path, _Known, FORMAT_VERSION, "it is written anew")
        self._macs, self.copy_of = (known.macs, known.copy_of) if known else ((), None)

    @property
    def changed(self) -> bool:
        return bool(self._macs) and _identifying_macs().isdisjoint(self._macs)

    def mark_as_original(self) -> None:
        self._keep(tuple(sorted(_identifying_macs())), None)

    def mark_as_copy(self, token_id: str) -> None:
        self._keep(self._macs, token_id)

    def _keep(self, own_macs: tuple[str, ...], copy_of: str | None) -> None:
        if (own_macs, copy_of) != (self._macs, self.copy_of):
            self._macs, self.copy_of = own_macs, copy_of
            with contextlib.suppress(OSError):  # A full disk must not keep the agent offline.
                versioned_files.write(self._path, _Known(FORMAT_VERSION, own_macs, copy_of))
