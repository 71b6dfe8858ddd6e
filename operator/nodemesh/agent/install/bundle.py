"""The bundle that this agent runs from, if it does, and the parts that lie beside it."""

import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from nodemesh.agent.install import installation
from nodemesh.protocol import bundles, codec
from nodemesh.protocol.bundles import Manifest

PARTS = "parts"


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest

    @property
    def hash(self) -> str | None:
        """The `short_hash` of its base archive, unless it was unpacked by hand."""
        found = re.fullmatch(rf"{installation.RELEASE}\.([0-9a-f]{{12}})", self.root.name)
        return found[1] if found else None

    @property
    def parts_folder(self) -> Path:
        """All releases share it, so an upgrade fetches only the parts that changed."""
        return self.root.parent / PARTS

    def part_folder(self, name: str) -> Path:
        return self.parts_folder / f"{name}-{self.manifest.parts[name].short_hash}"

    def copies_of(self, name: str) -> list[Path]:
        """This release's own copy of a part if it is here, and then others, the newest first."""
        own = self.part_folder(name)
        found = self.parts_folder.glob(f"{name}-*")
        return sorted(found, key=lambda copy: (copy != own, -copy.stat().st_ctime))

    def program_folders(self) -> list[Path]:
        copies = (copy for name in self.manifest.parts for copy in self.copies_of(name))
        return [folder / bundles.PROGRAMS for folder in (self.root, *copies)]


def read(root: Path) -> Bundle:
    content = (root / bundles.MANIFEST).read_bytes()
    return Bundle(root, codec.decode_stored(content, Manifest, bundles.FORMAT_VERSION))


@cache
def own() -> Bundle | None:
    root = Path(sys.executable).parents[1]
    return read(root) if (root / bundles.MANIFEST).exists() else None
