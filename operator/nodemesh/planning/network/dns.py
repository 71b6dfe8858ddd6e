"""The mesh's DNS zone. Each host makes the records itself, from the members and the services."""

from nodemesh.planning.core.feature import Feature, Sources
from nodemesh.planning.core.views import Views
from nodemesh.protocol import steps


def _build(sources: Sources, views: Views) -> None:
    views.add("domain", sources.spec.dns.domain)
    views.require(steps.DNS, "DNSReady")


FEATURE = Feature(_build)
