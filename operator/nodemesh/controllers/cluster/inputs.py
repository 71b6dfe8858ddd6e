"""Notices when something that the features read has changed, so that a cluster needs a new plan."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.index import Index
from nodemesh.planning import features
from nodemesh.planning.core.feature import ClusterInputs, NodeInputs


class Inputs:
    """Any event wakes the cluster that it concerns. What the features read decides the rest."""

    def __init__(self, store: Store, agents: Agents, wake: Callable[[Key], None]) -> None:
        self._store, self._agents, self._wake = store, agents, wake
        # By cluster: what was last read of each node, and under None of the cluster itself.
        self._read: dict[Key, dict[str | None, object]] = {}
        self._touched: defaultdict[Key, set[str]] = defaultdict(set)
        records = store.records
        for by_key in (store.clusters, records.clusters):
            by_key.listeners.append(lambda key, _old, _new: wake(key))
        for grouped in (store.services, store.deployments, records.services, records.deployments):
            self._follow(grouped, lambda cluster, _name: wake(cluster))
        for by_node in (store.nodes, records.nodes):
            self._follow(by_node, self._touch)  # This reaches the cluster that a node has left.
        for listeners in (records.nodes.listeners, agents.presence.listeners):
            listeners.append(lambda key, _old, _new: self._touch_clusters_of(key))

    def have_changed(self, cluster: NodeCluster) -> bool:
        """Whether anything differs from what it was at the last call."""
        store, records, key = self._store, self._store.records, cluster.key
        inputs = ClusterInputs(
            cluster,
            records.clusters[key],
            records.services.group(key),
            store.deployments.group(key),
            records.deployments.group(key),
        )
        touched = self._touched.pop(key, set())
        if key not in self._read:
            touched |= store.node_names(key)
        fresh: dict[str | None, object] = {None: features.read_cluster(inputs)}
        for name in touched:
            fresh[name] = features.read_node(inputs, self._node(key.sibling(name)))
        known = self._read.setdefault(key, {})
        changed = any(known.get(name) != value for name, value in fresh.items())
        known.update(fresh)
        for name in touched - store.node_names(key) if changed else ():
            del known[name]
        return changed

    def forget(self, cluster: Key) -> None:
        self._read.pop(cluster, None)
        self._touched.pop(cluster, None)

    def _node(self, key: Key) -> NodeInputs:
        session, store = self._agents.session(key), self._store
        hello = session.hello if session else None
        return NodeInputs(store.nodes.get(key), store.records.nodes[key], hello)

    def _follow(self, index: Index[Any], then: Callable[[Key, str], None]) -> None:
        def changed(key: Key, old: object, new: object) -> None:
            for cluster in index.groups_of(key, old, new):
                then(cluster, key.name)

        index.listeners.append(changed)

    def _touch_clusters_of(self, key: Key) -> None:
        nodes, records = self._store.nodes, self._store.records.nodes
        for cluster in nodes.groups_of(key, nodes.get(key)) | records.groups_of(key, records[key]):
            self._touch(cluster, key.name)

    def _touch(self, cluster: Key, node: str) -> None:
        if self._store.clusters.get(cluster):
            self._touched[cluster].add(node)
            self._wake(cluster)
