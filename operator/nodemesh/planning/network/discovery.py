"""Gossip's key, and whether discovery has converged on a node."""

from collections.abc import Callable

from nodemesh.errors import some
from nodemesh.planning.core.feature import Feature, Sources
from nodemesh.planning.core.views import Views
from nodemesh.protocol import steps
from nodemesh.protocol.report import GOSSIP_PROTOCOL, GossipState, Liveness

# Stands among the missing peers when the node's own gossip does not run. No node has this name.
OWN_GOSSIP = "its own gossip"


def converged(protocol: int, state: GossipState, seen: int | None, expected: int) -> bool:
    if protocol != GOSSIP_PROTOCOL or state == "inactive":
        return False
    return state == "converged" if seen is None else seen >= expected


def missing(own: Liveness | None, liveness_of: Callable[[str], Liveness | None]) -> list[str]:
    """What keeps a node from converging: the peers that it does not see, or OWN_GOSSIP.

    `liveness_of` gives None for a peer that is unreachable or has not applied the network.
    """
    if own is None:
        return [OWN_GOSSIP]
    # A peer that sees nobody is the one at fault, unless this node sees nobody either.
    absent = [
        name
        for name in own.missing
        if (theirs := liveness_of(name)) and not (own.alive and theirs.alive == 0)
    ]
    if converged(own.protocol, own.state, own.alive, (own.alive or 0) + len(absent)):
        return []
    return absent if absent and own.state != "inactive" else [OWN_GOSSIP]


def complaint(missed: list[str], port: int) -> str:
    if missed == [OWN_GOSSIP]:
        return "discovery did not converge: gossip is not running, or speaks another protocol"
    return (
        f"discovery did not converge: this node cannot see {some(missed)}; "
        f"check that UDP port {port} is open between them"
    )


def _build(sources: Sources, views: Views) -> None:
    views.add("gossipKey", sources.gossip_key)
    views.require(steps.DISCOVERY, "DiscoveryReady")


FEATURE = Feature(_build)
