"""What instances and jobs use, as their hosts measure it and as `nodemesh top` shows it."""

from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value
from nodemesh.protocol.report import Allocatable
from nodemesh.protocol.values import Count, Text

Amount = Annotated[int, Meta(ge=0, le=2**62)]


class Usage(Value):
    """A figure is None if nothing runs, or if the host's cgroups do not count it."""

    cpu_microseconds: Amount | None = None
    memory: Amount | None = None  # In bytes, without the page cache that can be dropped at once.
    processes: Count | None = None  # Threads count too, as they do against the limit.
    millicore_limit: Amount | None = None
    memory_limit: Amount | None = None
    process_limit: Amount | None = None
    out_of_memory_kills: Count = 0


class WorkloadUsage(Value):
    service: str
    instance: str
    node: str
    job: bool
    restarts: int
    usage: Usage
    millicores: int | None = None  # Between two measurements.


class NodeUsage(Value):
    """The figures are the sums over its workloads. They are None if it could not be asked."""

    name: str
    allocatable: Allocatable | None = None
    millicores: int | None = None
    memory: int | None = None
    error: Text | None = None


class TopQuery(Value):
    service: str | None = None
    node: str | None = None


class Top(Value):
    workloads: list[WorkloadUsage]
    nodes: list[NodeUsage]
    omitted: int = 0  # Rows for which the answer had no room.
