"""kopf's handlers for Nodes."""

from functools import partial
from typing import Any

import kopf

from nodemesh.api.base import GROUP, VERSION
from nodemesh.api.node import Node
from nodemesh.controllers.node.reconciler import NodeReconciler
from nodemesh.controllers.runtime import departures, finalizers
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.runtime.watches import is_in, key_of


def register(registry: kopf.OperatorRegistry, store: Store, nodes: NodeReconciler) -> None:
    @kopf.daemon(GROUP, VERSION, Node.plural, when=is_in(store.nodes), registry=registry)
    async def reconcile(meta: kopf.Meta, **_: Any) -> None:
        """Apply the node's view through its agent, retry with backoff, and set its conditions."""
        await nodes.loop.run_daemon(key_of(meta), meta["uid"])

    @kopf.on.delete(GROUP, VERSION, Node.plural, registry=registry)
    async def retire(meta: kopf.Meta, **_: Any) -> None:
        """Record the leave that the host is owed. The deletion does not wait for the host."""
        record = partial(departures.retire_node, store)
        await finalizers.finalize(store.nodes, nodes.loop, key_of(meta), record)
