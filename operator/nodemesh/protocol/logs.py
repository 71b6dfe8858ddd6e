"""The arguments and result of a request for a service's output."""

from datetime import datetime

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import InstanceId, Name, Text, Word


class LogQuery(Value):
    node: str | None = None
    cursors: dict[str, Word] = {}  # Where to resume each instance's log.
    instance: str | None = None
    previous: bool = False
    before_rollout: bool = False
    # While following: the nodes of the instances that were running at the last answer.
    followed: dict[InstanceId, Name] | None = None


class EndedInstance(Value):
    instance: InstanceId
    time: datetime
    last_exit: Text = ""


class InstanceLog(Value):
    instance: str
    node: str
    text: str = ""
    cursor: str | None = None
    error: str | None = None
    ended: bool = False
    note: str | None = None  # What it is, unless it is a running instance.
