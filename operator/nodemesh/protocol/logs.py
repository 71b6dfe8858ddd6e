"""The arguments and result of a request for a service's output."""

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Word


class LogQuery(Value):
    node: str | None = None
    cursors: dict[str, Word] = {}  # Where to resume each instance's log.


class InstanceLog(Value):
    instance: str
    node: str
    text: str = ""
    cursor: str | None = None
    error: str | None = None
