"""The Pod label by which the gateway's Service reaches only the leader."""

import contextlib

from nodemesh.api.base import GROUP, Key
from nodemesh.kube.client import PODS, Api, NotFoundError

LEADER_LABEL = f"{GROUP}/leader"


async def move_to(api: Api, pod: str) -> None:
    """Put the label on this Pod and take it off others, since a killed leader cannot do so."""
    labelled = api.list(PODS, api.namespace, labelSelector=LEADER_LABEL)
    holders = {body["metadata"]["name"] async for body in labelled}
    for name in sorted(holders ^ {pod}, key=lambda name: name == pod):
        labels = {LEADER_LABEL: "true" if name == pod else None}
        with contextlib.suppress(NotFoundError):
            await api.patch(PODS, Key(api.namespace, name), {"metadata": {"labels": labels}})
