"""Takes a retiring instance through its drain time and its stop, and then off the record."""

from datetime import timedelta

from msgspec.structs import replace

from nodemesh.planning.core.records import InstanceRecord
from nodemesh.planning.services.capacity import runs_containers
from nodemesh.planning.services.rollout.state import Rollout
from nodemesh.protocol.programs import STOP_SECONDS

# An older agent drops an instance from its report when it begins to stop it, and not at the end.
_UNREPORTED_STOP = timedelta(seconds=STOP_SECONDS + 2)


def drain(rollout: Rollout) -> None:
    """The clock starts when an instance's host has withdrawn it, or cannot be asked.

    A deleted service has no other instance to which callers could go, so it does not drain.
    """
    for key, placed in list(rollout.instances.items()):
        if not placed.retiring:
            continue
        state = rollout.state(key)
        if placed.withdrawn is None and (state is None or state.retiring):
            placed = rollout.instances[key] = replace(placed, withdrawn=rollout.now)
        if (
            placed.dismissed
            or rollout.record.deleting
            or (placed.withdrawn and rollout.due(placed.withdrawn + rollout.spec.drain_time))
        ):
            _stop(rollout, key, placed)


def _stop(rollout: Rollout, key: str, placed: InstanceRecord) -> None:
    """It stays on record, and so keeps its network and its rules, until it has ended."""
    host, state = rollout.hosts[placed.node], rollout.state(key)
    # These are waited for even while their host is offline.
    exclusive = not rollout.record.deleting and (
        rollout.stops_first(placed) or rollout.holds_volumes(placed.node, placed.version)
    )
    vanished = None
    if runs_containers(host.member) and not rollout.specs[placed.version].external:
        stopped = placed.dismissed and state is not None and state.stopped
        gone = stopped or (host.offline_since is not None and not exclusive)
    else:
        if placed.dismissed and host.report and state is None:
            vanished = placed.vanished or rollout.now
        gone = not exclusive or (
            vanished is not None
            and (not placed.unobserved or rollout.due(vanished + _UNREPORTED_STOP))
        )
    if gone:
        del rollout.instances[key]
    else:
        rollout.instances[key] = replace(placed, dismissed=True, vanished=vanished)
