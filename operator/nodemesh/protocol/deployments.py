"""A host deployment, as one host runs it."""

from typing import Literal

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Name, Text

# From this version of its step on, an agent passes an order's variables on, and can cancel it.
VARIABLES_AND_CANCEL = 2


class Order(Value):
    """Tells a host to run one revision of a deployment."""

    name: Name
    revision: str
    apply: tuple[str, ...]
    timeout: float
    health_check: tuple[str, ...] = ()
    rollback: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    secret_variables: tuple[str, ...] = ()  # The names of those whose values come from Secrets.


class Job(Value):
    """A host's progress with the last revision of a deployment that it accepted."""

    revision: Text
    stage: Literal["applying", "checking", "rollingBack", "done", "failed"]
    message: Text = ""
    cancelled: bool = False  # It ends as failed, and `message` says what state the host is in.

    @property
    def running(self) -> bool:
        return self.stage not in ("done", "failed")
