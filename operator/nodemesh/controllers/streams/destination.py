"""What each action of a NodeStream decides: the host, and what it is asked."""

from typing import NamedTuple

from nodemesh.protocol.codec import Value


class Destination(NamedTuple):
    node: str
    purpose: str  # One of those in `protocol.streams`.
    arguments: Value
    # It follows the user's name in the record, as in "exports the volume data". No secret.
    deed: str
