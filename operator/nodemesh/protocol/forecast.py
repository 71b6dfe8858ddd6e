"""The arguments and result of the request that `nodemesh plan` makes."""

from typing import Any, Literal

from nodemesh.errors import some
from nodemesh.protocol.codec import Value


class Settings(Value):
    """A Secret or a ConfigMap that hosts may be given. Its values stay with the command."""

    kind: Literal["Secret", "ConfigMap"]
    name: str
    keys: list[str]


class Proposal(Value):
    objects: list[dict[str, Any]]
    prune: bool = False  # Plan as if the namespace's other objects were deleted.
    settings: list[Settings] = []


class Effect(Value):
    """One predicted change. It holds names only, never a value that would be sent to a host."""

    kind: str
    subject: str
    text: str
    hosts: tuple[str, ...] = ()
    more_hosts: int = 0
    warning: bool = False

    @property
    def line(self) -> str:
        hosts = some([*self.hosts, *[""] * self.more_hosts])
        return f"{hosts}: {self.text}" if hosts else self.text


class Forecast(Value):
    cluster: str
    new_revision: bool
    peers: int
    effects: list[Effect]
