"""Which names still lack an ACME certificate, and why.

Caddy obtains them in the background. Only its storage shows success, and only its log the cause
of a failure.
"""

import contextlib
import re
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from nodemesh.agent.linux import daemons
from nodemesh.errors import NodemeshError
from nodemesh.pki import certificates

_LOG_BYTES = 2 * 1024 * 1024
_FAILED = "could not get certificate from issuer"
# Caddy repeats the name, the address and each stage of its work before it comes to the cause.
_PREAMBLE = re.compile(r".*(urn:ietf:params:acme:error:|performing request: )", re.S)
_CHALLENGE_ERRORS = ("connection", "dns", "unauthorized", "incorrectResponse", "tls")


class _Failure(msgspec.Struct):
    msg: str
    identifier: str
    error: str


def explain(error: str) -> str:
    if (found := _PREAMBLE.match(error)) is None:
        return error
    cause = error[found.end() :]
    if not found[1].startswith("urn"):
        return f"the CA cannot be reached (check spec.acme): {cause}"
    if cause.startswith(_CHALLENGE_ERRORS):
        return f"the challenge failed (the name must lead to port 80 of an ingress node): {cause}"
    return f"the CA refused: {cause}"


class Watcher:
    def __init__(self, daemon: str, storage: Path) -> None:
        self._daemon, self._storage = daemon, storage
        self._cursor: str | None = None
        # Other lines may push a failure out of the log long before Caddy tries again.
        self._causes: dict[str, str] = {}

    def lacking(self, hosts: Collection[str]) -> dict[str, str]:
        """Return a sentence for each of these names that has no valid certificate."""
        missing = set(hosts) - self._certified(hosts)
        if missing:
            self._read_log()
        self._causes = {host: cause for host, cause in self._causes.items() if host in missing}
        return {
            host: f"{host} has no certificate: {self._causes.get(host, 'Caddy is asking the CA')}"
            for host in missing
        }

    def _certified(self, hosts: Collection[str]) -> set[str]:
        found, now = set(), datetime.now(UTC)
        for path in self._storage.glob("certificates/*/*/*.crt") if hosts else ():
            with contextlib.suppress(NodemeshError, OSError, UnicodeError):
                if path.stem in hosts and path.is_file():
                    expires = certificates.read_certificate(path.read_text()).not_valid_after_utc
                    found |= {path.stem} if expires > now else set()
        return found

    def _read_log(self) -> None:
        text, self._cursor = daemons.read_log(self._daemon, _LOG_BYTES, self._cursor)
        for line in (line for line in text.splitlines() if _FAILED in line):
            with contextlib.suppress(msgspec.DecodeError):
                if (failure := msgspec.json.decode(line, type=_Failure)).msg == _FAILED:
                    self._causes[failure.identifier] = explain(failure.error)
