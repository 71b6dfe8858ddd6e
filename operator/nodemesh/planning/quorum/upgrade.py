"""Restarting a quorum's members one at a time, for a newer etcd or for changed flags.

No member moves to a new release series until all can follow. That keeps the time short in which
two series run side by side, and lets the first hosts to get a new agent go back to the old one.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

from nodemesh.errors import some
from nodemesh.planning.quorum.steps import RaftMember, Step, Wait
from nodemesh.protocol.quorum import EtcdStatus, release_series, version_numbers

WAITING = "UpgradeWaiting"


def _newest(engine: EtcdStatus) -> str:
    return max(engine.running or "0.0.0", engine.installed or "0.0.0", key=version_numbers)


def _obstacle(
    member: RaftMember, engine: EtcdStatus | None, target: str, *, new_series: bool
) -> str:
    if not member.healthy:
        return f"{member.name} is down or being updated"
    if engine is None or engine.running is None:
        return f"{member.name}'s agent is away, or too old to say what it has" if new_series else ""
    if release_series(_newest(engine)) < release_series(target):
        return f"{member.name} has only etcd {_newest(engine)}"
    return f"{member.name}: {engine.obstacle}" if engine.obstacle else ""


def next_upgrade(
    voters: Sequence[RaftMember], leader: str, engines: Mapping[str, EtcdStatus]
) -> Step | Wait | None:
    """For a quorum with no change of membership due. `engines` are by node."""
    running = {name: engine.running for name, engine in engines.items() if engine.running}
    target = max(map(_newest, engines.values()), key=version_numbers, default="0.0.0")
    new_series = any(release_series(v) < release_series(target) for v in running.values())
    behind = [
        member
        for member in voters
        if member.name in running and running[member.name] != _newest(engines[member.name])
    ]
    if not (behind or new_series):
        return None
    obstacles = (_obstacle(m, engines.get(m.name), target, new_series=new_series) for m in voters)
    if found := sorted(filter(None, obstacles)):
        return Wait(WAITING, f"the move to etcd {target} waits: {some(found, 3)}")
    return _next_in_turn("upgrade", behind, voters, leader)


def next_restart(
    voters: Sequence[RaftMember], leader: str, engines: Mapping[str, EtcdStatus]
) -> Step | Wait | None:
    """Like `next_upgrade`, for members whose etcd runs with other flags than it should."""
    due = [m for m in voters if m.name in engines and engines[m.name].flags_changed]
    if not due:
        return None
    if down := sorted(member.name for member in voters if not member.healthy):
        message = f"the restart for etcd's new flags waits: down or being updated: {some(down)}"
        return Wait("RestartWaiting", message)
    return _next_in_turn("restart", due, voters, leader)


def _next_in_turn(
    verb: Literal["upgrade", "restart"],
    due: Sequence[RaftMember],
    voters: Sequence[RaftMember],
    leader: str,
) -> Step:
    """The leader goes last and hands over first, so that no election has to time out."""
    member = min(due, key=lambda m: (m.id == leader, m.name))
    if member.id == leader and len(voters) > 1:
        successor = min((other for other in voters if other != member), key=lambda m: m.name)
        return Step("transfer", successor.name, successor.id)
    return Step(verb, member.name, member.id)
