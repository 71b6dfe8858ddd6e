"""What `nodemesh volume` says to the operator, and the operator to a host."""

from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Name, Text

# One answer of an agent has room for the details of this many volumes.
MAX_LISTED = 300


class VolumeQuery(Value):
    service: Name | None = None
    measure: bool = True


class VolumeOrder(Value):
    """An export, an import or a deletion. It needs no node if only one can be meant."""

    service: Name
    name: Name
    node: Name | None = None
    live: bool = False  # Export it although it is in use.
    strip_components: Annotated[int, Meta(ge=0, le=100)] = 0
    forget: bool = False  # Drop what is recorded of it, and leave its files.

    def __str__(self) -> str:
        return f"{self.service}/{self.name}"


class VolumeFacts(Value):
    """What a host sees of a volume."""

    service: Name
    name: Name
    size: int | None = None  # In bytes on the disk. None if it was not measured in time.
    in_use: bool = False
    problem: Text | None = None


class ListedVolume(Value, omit_defaults=False):
    service: str
    name: str
    node: str
    state: str
    size: int | None = None
    message: str | None = None
