"""The ConfigMap `CLUSTER-state`, in which a cluster's state is published."""

import base64
from http import HTTPStatus

from nodemesh.api.base import API_VERSION, GROUP
from nodemesh.api.cluster import NodeCluster
from nodemesh.kube.client import CONFIG_MAPS, Api, Body, RefusedError
from nodemesh.protocol.documents import compress_if_large

STATE_LABEL = f"{GROUP}/state"


async def publish(api: Api, cluster: NodeCluster, state: str) -> None:
    key = cluster.key.sibling(f"{cluster.metadata.name}-state")
    suffix, data = compress_if_large(state)
    content: Body = {"data": {"state.json": state}}
    if suffix:
        content = {"binaryData": {f"state.json{suffix}": base64.b64encode(data).decode()}}
    owner = {
        "apiVersion": API_VERSION,
        "kind": "NodeCluster",
        "name": cluster.metadata.name,
        "uid": cluster.metadata.uid,
    }
    new: Body = {"metadata": {**key._asdict(), "labels": {STATE_LABEL: owner["name"]}}}
    current = await api.get(CONFIG_MAPS, key) or new
    if STATE_LABEL not in current["metadata"].get("labels", {}):
        raise RefusedError(HTTPStatus.CONFLICT, f"the ConfigMap {key} is not nodemesh's; rename it")
    wanted = {"metadata": current["metadata"] | {"ownerReferences": [owner]}, **content}
    if not wanted.items() <= current.items():
        await api.save(CONFIG_MAPS, wanted)
