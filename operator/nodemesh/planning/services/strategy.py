"""Whether an instance stops before its successor starts, and how to tell the user why."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from msgspec.structs import replace

from nodemesh.api.service import NodeServiceSpec, Strategy
from nodemesh.errors import one_line
from nodemesh.planning.core.records import InstanceRecord
from nodemesh.protocol.report import Report


class Reason(StrEnum):
    SPECIFIED = "Specified"
    SPECIFIED_DESPITE_DATA = "SpecifiedDespiteData"
    HOLDS_DATA = "HoldsData"
    NO_DATA_SEEN = "NoDataSeen"
    AGENT_TOO_OLD = "AgentTooOld"


class Choice(NamedTuple):
    strategy: Strategy
    reason: Reason
    message: str

    @property
    def risky(self) -> bool:
        """Whether it endangers data, or brings an outage that the spec did not ask for."""
        return self.reason not in (Reason.SPECIFIED, Reason.NO_DATA_SEEN)


def observed(placed: InstanceRecord, report: Report | None, key: str) -> InstanceRecord:
    """The instance with what its host says of its data. Data that was once seen is remembered."""
    state = report.instances.get(key) if report else None
    if state is None or (placed.data and not (placed.inherited and (state.ready or state.data))):
        return placed
    data = one_line(state.data or "", 200)
    return replace(placed, data=data, inherited=False, unobserved=state.data is None)


def stops_first(spec: NodeServiceSpec, placed: InstanceRecord) -> bool:
    return spec.strategy is Strategy.RECREATE if spec.strategy else bool(placed.data)


def choose(spec: NodeServiceSpec, instances: Iterable[InstanceRecord]) -> Choice:
    """Each instance is treated by its own host's report. This names the one that matters most."""
    ordered = sorted(instances, key=lambda placed: placed.node)
    stop_first = "the old instance stops before the new one starts"
    overlap = "the new instance starts beside the old one"
    writer = next((placed for placed in ordered if placed.data), None)
    writes = f"it writes to {writer.data} on {writer.node}" if writer else ""
    if spec.strategy is Strategy.ROLLING_UPDATE and writes:
        message = f"{overlap}, as spec.strategy says, although {writes}"
        return Choice(spec.strategy, Reason.SPECIFIED_DESPITE_DATA, message)
    if spec.strategy:
        order = stop_first if spec.strategy is Strategy.RECREATE else overlap
        return Choice(spec.strategy, Reason.SPECIFIED, f"{order}, as spec.strategy says")
    if unseen := next((placed for placed in ordered if placed.unobserved), None):
        message = (
            f"{overlap}, and may damage its data, because the agent on {unseen.node} is too old "
            "to see whether it has any; upgrade that agent, or set spec.strategy"
        )
        return Choice(Strategy.ROLLING_UPDATE, Reason.AGENT_TOO_OLD, message)
    if writes:
        return Choice(Strategy.RECREATE, Reason.HOLDS_DATA, f"{stop_first}, because {writes}")
    message = f"{overlap}, because none was seen to write to a host's files, other than logs"
    return Choice(Strategy.ROLLING_UPDATE, Reason.NO_DATA_SEEN, message)
