"""The arguments and result of the request that `nodemesh plan` makes."""

from typing import Any

from nodemesh.protocol.codec import Value


class Proposal(Value):
    objects: list[dict[str, Any]]
    prune: bool = False  # Plan as if the namespace's other objects were deleted.


class Effect(Value):
    """One predicted change. It holds names only, never a value that would be sent to a host."""

    kind: str
    subject: str
    text: str
    hosts: tuple[str, ...] = ()
    more_hosts: int = 0
    warning: bool = False


class Forecast(Value):
    cluster: str
    new_revision: bool
    peers: int
    effects: list[Effect]
