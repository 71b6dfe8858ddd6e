"""kopf's handlers for NodeClusters."""

import time
from typing import Any

import kopf

from nodemesh.api.base import GROUP, VERSION
from nodemesh.api.cluster import NodeCluster
from nodemesh.controllers.cluster.reconciler import ClusterReconciler
from nodemesh.controllers.node.reconciler import NodeReconciler
from nodemesh.controllers.runtime import finalizers
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.runtime.watches import is_in, key_of

_CLUSTERS = (GROUP, VERSION, NodeCluster.plural)


def register(
    registry: kopf.OperatorRegistry,
    store: Store,
    clusters: ClusterReconciler,
    nodes: NodeReconciler,
) -> None:
    @kopf.daemon(*_CLUSTERS, when=is_in(store.clusters), registry=registry)
    async def reconcile(meta: kopf.Meta, **_: Any) -> None:
        """Plan the nodes' views, and sum their statuses up in the cluster's conditions."""
        await clusters.loop.run_daemon(key_of(meta), meta["uid"])

    # Each cluster has its own driftInterval, so the timer only asks whether that has passed.
    @kopf.timer(*_CLUSTERS, interval=1, registry=registry)
    async def inspect_drift(meta: kopf.Meta, memo: Any, **_: Any) -> None:
        key, now = key_of(meta), time.monotonic()
        cluster, last = store.clusters.get(key), memo.setdefault("inspected", now)
        if cluster and now - last >= cluster.spec.drift_interval.total_seconds():
            memo["inspected"] = now
            nodes.inspect_all(key)

    @kopf.on.delete(*_CLUSTERS, registry=registry)
    async def dissolve(meta: kopf.Meta, **_: Any) -> None:
        """Record every member's leave, or orphan them all."""
        await finalizers.finalize(store.clusters, clusters.loop, key_of(meta), clusters.dissolve)
