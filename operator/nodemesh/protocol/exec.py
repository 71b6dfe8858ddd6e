"""What `nodemesh exec` says to the operator and, on its stream, to the agent."""

from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import InstanceId, Text

# The arguments as JSON, which must fit in one frame.
MAX_COMMAND_BYTES = 60_000

Cells = Annotated[int, Meta(ge=0, le=65535)]


class ExecQuery(Value):
    program: Annotated[str, Meta(min_length=1, max_length=4096)]
    node: Text | None = None
    instance: Text | None = None


class ExecTarget(Value):
    program: str
    instance: InstanceId


class TerminalSize(Value):
    """Every control frame after the first."""

    rows: Cells
    columns: Cells


class ExecStart(Value):
    """The first control frame. Arguments may be secret, so Kubernetes never sees them."""

    arguments: tuple[str, ...] = ()
    terminal: TerminalSize | None = None
