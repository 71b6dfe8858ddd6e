"""The BGP sessions of a cluster's speakers."""

from nodemesh.planning.core.feature import Feature, Sources
from nodemesh.planning.core.selectors import select
from nodemesh.planning.core.views import Views
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Bgp, Neighbor


def speakers(sources: Sources) -> tuple[str, ...]:
    spec = sources.spec.bgp
    return tuple(select(spec.speakers, sources.host_traits)) if spec and spec.speakers else ()


def _build(sources: Sources, views: Views) -> None:
    if spec := sources.spec.bgp:
        pairs = sorted((neighbor.address, neighbor.asn) for neighbor in spec.neighbors)
        nodes = speakers(sources)
        views.add("bgp", Bgp(spec.asn, nodes, tuple(Neighbor(*pair) for pair in pairs)), nodes)
        views.require(steps.BGP, "BGPReady", nodes)


FEATURE = Feature(_build)
