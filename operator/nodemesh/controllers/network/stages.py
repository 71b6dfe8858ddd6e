"""The stages of a cluster's plan that try a change on canaries, and that rotate keys."""

from datetime import UTC, datetime

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.node import ROTATE_ANNOTATION, Node
from nodemesh.controllers.quorum.membership import leaving_members
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.core.records import ClusterRecord, Membership
from nodemesh.planning.network import canaries, rotation
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.protocol.messages import Hello


def try_on_canaries(spec: NodeClusterSpec, record: ClusterRecord, hosts: Hosts) -> canaries.Staging:
    proved, now = NodeClusterSpec.model_validate(record.spec), datetime.now(UTC)
    return canaries.stage(spec, proved, record.trial, record.revision, hosts, now)


def rotate_keys(
    store: Store,
    cluster: Key,
    spec: NodeClusterSpec,
    members: dict[str, Membership],
    nodes: dict[str, Node],
    hellos: dict[str, Hello],
) -> rotation.Rotation:
    reports = {name: hello.report for name, hello in hellos.items()}
    requests = {n: node.metadata.annotations.get(ROTATE_ANNOTATION) for n, node in nodes.items()}
    record, obstacles = store.records.clusters[cluster], {}
    peers = members | leaving_members(store, cluster, record.quorum)
    for name in (name for name, peer in peers.items() if peer.addresses):
        status = nodes[name].status if name in nodes else None
        if found := rotation.obstacle(status, record.revision, connected=name in hellos):
            obstacles[name] = found
    every, now = spec.network.key_rotation, datetime.now(UTC)
    return rotation.rotate(members, reports, obstacles, requests, every, now)
