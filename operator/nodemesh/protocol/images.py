"""The container images that a host is to have, and what it reports of each."""

from typing import Annotated, Literal

from msgspec import Meta

from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Text

MAX_IMAGES = 256  # A report has room for this many.

Digest = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
PullFailure = Literal[
    "ImageNotFound",
    "LoginRefused",
    "DiskFull",
    "RegistryUnreachable",
    "EngineUnusable",
    "PullFailed",
]


class Image(Value):
    name: str  # As the spec gives it.
    digest: Digest | None = None  # Without one, the host asks the registry what the tag means.
    login: str | None = None  # The pull Secret's `.dockerconfigjson`.

    @property
    def pinned(self) -> str | None:
        """The digest that it must have, if that is settled."""
        return self.digest or self.name.partition("@")[2] or None


class ImageState(Value):
    digest: Digest | None = None  # Set once the image is whole on the host.
    failure: PullFailure | None = None  # Of the last attempt. The host keeps trying.
    message: Text = ""  # The pull's progress, or the failure's cause and remedy.


def image_key(owner: str, name: str, restart: str | None = None) -> str:
    """A tag is resolved once for each key, so an edit that keeps `image` keeps the digest."""
    return codec.digest([owner, name, restart], 10)
