"""A host deployment, as one host runs it."""

from typing import Literal

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Name, Text


class Order(Value):
    """Tells a host to run one revision of a deployment."""

    name: Name
    revision: str
    apply: tuple[str, ...]
    timeout: float
    health_check: tuple[str, ...] = ()
    rollback: tuple[str, ...] = ()


class Job(Value):
    """A host's progress with the last revision of a deployment that it accepted."""

    revision: Text
    stage: Literal["applying", "checking", "rollingBack", "done", "failed"]
    message: Text = ""

    @property
    def running(self) -> bool:
        return self.stage not in ("done", "failed")
