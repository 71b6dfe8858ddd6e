"""Whether an instance stops before its successor starts, and how to tell the user why."""

from collections.abc import Iterable
from enum import StrEnum

from msgspec.structs import replace

from nodemesh.api.service import NodeServiceSpec, Strategy, StrategyStatus
from nodemesh.errors import one_line, some
from nodemesh.planning.core.records import InstanceRecord
from nodemesh.protocol.report import Report


class Reason(StrEnum):
    SPECIFIED = "Specified"
    SPECIFIED_DESPITE_DATA = "SpecifiedDespiteData"
    KEPT_VOLUME = "KeptVolume"
    HOLDS_DATA = "HoldsData"
    NO_DATA_SEEN = "NoDataSeen"
    AGENT_TOO_OLD = "AgentTooOld"


# The reasons that neither endanger data, nor bring an outage that the spec did not ask for.
HARMLESS = (Reason.SPECIFIED, Reason.KEPT_VOLUME, Reason.NO_DATA_SEEN)


def observed(placed: InstanceRecord, report: Report | None, key: str) -> InstanceRecord:
    """The instance with what its host says of its data. Data that was once seen is remembered."""
    state = report.instances.get(key) if report else None
    if state is None or (placed.data and not (placed.inherited and (state.ready or state.data))):
        return placed
    data = one_line(state.data or "", 200)
    return replace(placed, data=data, inherited=False, unobserved=state.data is None)


def stops_first(spec: NodeServiceSpec, placed: InstanceRecord) -> bool:
    if spec.kept_volumes:
        return True
    return spec.strategy is Strategy.RECREATE if spec.strategy else bool(placed.data)


def tie(spec: NodeServiceSpec, placed: InstanceRecord) -> str | None:
    """Why a drain cannot hand the instance over to another node."""
    if spec.external:
        return "is external"
    if spec.kept_volumes:
        return f"is pinned by its volume {some(list(spec.kept_volumes), 3)}"
    if spec.every_node:
        return "runs on every node that matches"
    if stops_first(spec, placed):
        return f"writes to {placed.data}" if placed.data else "has the strategy Recreate"
    return None


def choose(spec: NodeServiceSpec, instances: Iterable[InstanceRecord]) -> StrategyStatus:
    """Each instance is treated by its own host's report. This names the one that matters most."""
    ordered = sorted(instances, key=lambda placed: placed.node)
    stop_first = "the old instance stops before the new one starts"
    overlap = "the new instance starts beside the old one"
    writer = next((placed for placed in ordered if placed.data), None)
    writes = f"it writes to {writer.data} on {writer.node}" if writer else ""
    kind = spec.strategy or Strategy.ROLLING_UPDATE
    if spec.strategy is Strategy.ROLLING_UPDATE and writes:
        reason, cause = Reason.SPECIFIED_DESPITE_DATA, f"as spec.strategy says, although {writes}"
    elif spec.strategy:
        reason, cause = Reason.SPECIFIED, "as spec.strategy says"
    elif spec.kept_volumes:
        kind, reason = Strategy.RECREATE, Reason.KEPT_VOLUME
        cause = f"because the volume {spec.kept_volumes[0]} must never have two writers"
    elif unseen := next((placed for placed in ordered if placed.unobserved), None):
        reason = Reason.AGENT_TOO_OLD
        cause = (
            f"and may damage its data, because the agent on {unseen.node} is too old "
            "to see whether it has any; upgrade that agent, or set spec.strategy"
        )
    elif writes:
        kind, reason, cause = Strategy.RECREATE, Reason.HOLDS_DATA, f"because {writes}"
    else:
        reason = Reason.NO_DATA_SEEN
        cause = "because none was seen to write to a host's files, other than logs"
    order = stop_first if kind is Strategy.RECREATE else overlap
    return StrategyStatus(type=kind, reason=reason, message=f"{order}, {cause}")
