"""The release that the operator serves to hosts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from nodemesh.protocol.bundles import Archive


@dataclass(frozen=True)
class Bundle:
    version: str
    archive: Archive

    @property
    def hash(self) -> str:
        return self.archive.short_hash

    def __str__(self) -> str:
        return f"{self.version} ({self.hash})"

    def is_older_than(self, version: str) -> bool:
        """Only the leading numbers count, so a release candidate is neither older nor newer."""
        return _numbers(self.version) < _numbers(version)


def _numbers(version: str) -> list[int]:
    found = re.match(r"\d+(\.\d+)*", version)
    return [int(number) for number in found[0].split(".")] if found else []


@dataclass(frozen=True)
class Release:
    # Both are by architecture.
    bundles: Mapping[str, Bundle] = field(default_factory=dict)
    damaged: Mapping[str, str] = field(default_factory=dict)  # Why a bundle cannot be served.

    @property
    def version(self) -> str | None:
        return next((bundle.version for bundle in self.bundles.values()), None)

    @property
    def hashes(self) -> set[str]:
        return {bundle.hash for bundle in self.bundles.values()}

    def why_missing(self, architecture: str) -> str:
        if cause := self.damaged.get(architecture):
            return f"the operator's bundle for {architecture} is damaged: {cause}"
        return f"the operator has no bundle for {architecture}; `make release` builds them in"
