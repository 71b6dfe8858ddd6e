"""What of the disruption budget a cluster's plan depends on."""

from nodemesh.planning.core.feature import Feature
from nodemesh.planning.disruption.fleet import serves_ingress

FEATURE = Feature(
    reads=lambda inputs: {
        node: (entry.owner, entry.impact, entry.stage)
        for node, entry in inputs.disruptions.hosts.items()
    },
    reads_of_node=lambda inputs: inputs.node and serves_ingress(inputs.node.status),
    in_use=lambda inputs: inputs.services or inputs.jobs or inputs.cluster.spec.quorum,
)
