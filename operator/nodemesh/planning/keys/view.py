"""The keys' part of the views, and what a rotation reads of each node."""

from nodemesh.api.keys import KEY_ROTATION_PENDING
from nodemesh.planning.core.feature import ClusterInputs, Feature, NodeInputs, Sources
from nodemesh.planning.core.views import Views
from nodemesh.planning.keys.plan import ROTATING


def _build(sources: Sources, views: Views) -> None:
    for name, order in sources.keys.items():
        views.add(f"keys/{name}", order)
    views.add("firstGossipKey", sources.first_gossip_key)


def _reads_of_node(inputs: NodeInputs) -> object:
    status, report = inputs.node and inputs.node.status, inputs.report
    applied = status and (status.applied_revision, status.failed_attempt)
    return inputs.contact, applied, report and report.liveness and report.liveness.missing


def _is_rotating(inputs: ClusterInputs) -> bool:
    pending = inputs.cluster.status.condition(KEY_ROTATION_PENDING)
    return pending is not None and pending.reason == ROTATING


FEATURE = Feature(_build, reads_of_node=_reads_of_node, in_use=_is_rotating)
