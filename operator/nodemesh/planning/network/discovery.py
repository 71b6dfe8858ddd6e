"""Whether discovery has converged on a node."""

from collections.abc import Callable

from nodemesh.errors import some
from nodemesh.protocol.report import GOSSIP_PROTOCOL, GossipState, Liveness


def converged(protocol: int, state: GossipState, seen: int | None, expected: int) -> bool:
    if protocol != GOSSIP_PROTOCOL or state == "inactive":
        return False
    return state == "converged" if seen is None else seen >= expected


def doubts(liveness: Liveness | None, liveness_of: Callable[[str], Liveness | None]) -> list[str]:
    """What keeps a node from converging: the peers that it misses, or else its own gossip.

    `sight_of` gives None for a peer that is unreachable or has not applied the network.
    """
    if liveness is None:
        return [""]
    # A peer that sees nobody is the one at fault, unless this node sees nobody either.
    absent = [
        name
        for name in liveness.missing
        if (theirs := liveness_of(name)) and not (liveness.alive and theirs.alive == 0)
    ]
    if converged(
        liveness.protocol, liveness.state, liveness.alive, (liveness.alive or 0) + len(absent)
    ):
        return []
    return absent if absent and liveness.state != "inactive" else [""]


def complaint(missed: list[str], port: int) -> str:
    if not any(missed):
        return "discovery did not converge: gossip is not running, or speaks another protocol"
    return (
        f"discovery did not converge: this node cannot see {some(missed)}; "
        f"check that UDP port {port} is open between them"
    )
