"""The manifest of the agent's bundle, and the paths at which the gateway serves the bundle."""

from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
DOWNLOAD_PATH = "/v1/bundles"
JOIN_SCRIPT = "join.sh"
MANIFEST = "bundle.json"
# The folder, in the base and in each part, that holds what the agent runs.
PROGRAMS = "programs"

FILE_NAME = r"[a-z0-9][-+.a-z0-9]{0,100}"


class Archive(Value):
    file: Annotated[str, Meta(pattern=rf"\A{FILE_NAME}\Z")]
    sha256: str
    size: int
    unpacked_size: int
    # A part that holds its own path cannot lie in a folder that is named after the archive's hash.
    content_hash: str | None = None

    @property
    def short_hash(self) -> str:
        return (self.content_hash or self.sha256)[:12]


class Manifest(Value):
    """Pins each optional part by its hash, so the gateway cannot put other programs on a host."""

    version: int
    release: str
    architecture: str
    packages: dict[str, str]  # The version of each Debian package and Python library.
    parts: dict[str, Archive]
