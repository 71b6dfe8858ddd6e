"""What of the disruption budget a cluster's plan depends on."""

from nodemesh.planning.core.feature import Feature

FEATURE = Feature(
    reads=lambda inputs: {
        node: (entry.owner, entry.impact, entry.stage)
        for node, entry in inputs.disruptions.hosts.items()
    },
    in_use=lambda inputs: inputs.services or inputs.jobs or inputs.cluster.spec.quorum,
)
