"""The host's own networks that lie in the mesh's ranges, which our routes and firewall cut off."""

from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.linux.links import ALIAS, Topology, read_topology
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment, Network

REMEDY = "give that network other addresses"


def find(network: Network, topology: Topology) -> str | None:
    ours = {name for name, link in topology.links.items() if (link.alias or "").startswith(ALIAS)}
    for route in topology.routes:
        # A route as wide as /1 is a VPN's default route, not a network.
        if route.device not in (*ours, network.interface) and route.destination.prefixlen > 1:
            for block in filter(route.destination.overlaps, network.ranges):
                where = f"{route.destination} on {route.device}"
                return f"the range {block} overlaps this host's route to {where}"
    return None


class Overlap(Subsystem):
    """Reports an overlap that arose after the host joined. No step needs it, so it stops none."""

    name = steps.OVERLAP
    needs = (steps.WIREGUARD,)

    async def observe(self, wanted: Assignment) -> Observation:
        if found := find(wanted.mesh.network, await read_topology()):
            raise HostError(f"{found}; {REMEDY}")
        return Observation([])

    async def remove(self) -> str:
        return ""
