"""What must be installed and permitted before the operator can work."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nodemesh.api.cluster import NodeCluster
from nodemesh.api.crds import KINDS
from nodemesh.api.node import Node
from nodemesh.api.request import NodeRequest
from nodemesh.api.stream import NodeStream
from nodemesh.errors import NodemeshError, some
from nodemesh.kube import client
from nodemesh.kube.client import Api, Kind, NotFoundError

log = logging.getLogger(__name__)


def _rights(
    own: str, watched: Sequence[str | None], *, in_pod: bool
) -> Iterator[tuple[str, Kind, str | None]]:
    table: list[tuple[Kind, str, Sequence[str | None]]] = [
        (client.CONFIG_MAPS, "get list create update delete", [own]),
        (client.SECRETS, "create delete", [own]),
        (client.PODS, "list patch", [own] if in_pod else []),
        (client.SECRETS, "get", [own, *watched]),
        (client.EVENTS, "create", watched),
        (client.LEASES, "get create update", [own]),
        (client.CONFIG_MAPS, "get create update", watched),
        (Kind.of(Node), "get create", watched),
        (Kind.of(NodeCluster), "get", watched),
        (Kind.of(NodeRequest), "delete", watched),
        (Kind.of(NodeStream), "delete", watched),
    ]
    for kind in map(Kind.of, KINDS):
        table.append((kind, "list watch patch", watched))
        table.append((replace(kind, plural=f"{kind.plural}/status"), "patch", watched))
    for kind, verbs, namespaces in table:
        yield from ((verb, kind, where) for verb in verbs.split() for where in namespaces)


class MissingCrdError(NodemeshError):
    pass


async def served_verbs(api: Api) -> dict[str, list[str]]:
    """What the API server lets anyone do with each of our kinds, by plural."""
    try:
        served = (await api.request("GET", Kind.of(KINDS[0]).root))["resources"]
    except NotFoundError:
        return {}
    return {entry["name"]: entry["verbs"] for entry in served}


async def check_crds(api: Api) -> None:
    if missing := sorted({kind.plural for kind in KINDS} - (await served_verbs(api)).keys()):
        raise MissingCrdError(
            f"the cluster lacks the CRDs for {some(missing)}; "
            "install them with `nodemesh crds | kubectl apply --server-side -f -`"
        )


async def check_rights(api: Api, watched: Sequence[str | None], *, in_pod: bool) -> None:
    rights = list(_rights(api.namespace, watched, in_pod=in_pod))
    answers = await asyncio.gather(*(api.allows(*right) for right in rights))
    lacking = [
        f"{verb} {kind.plural} in {namespace or 'all namespaces'}"
        for (verb, kind, namespace), allowed in zip(rights, answers, strict=True)
        if not allowed
    ]
    if lacking:
        raise NodemeshError(
            f"the operator may not {some(lacking, 3)}; apply the RBAC in deploy/, "
            "or name only the namespaces that it may watch with --watch-namespace"
        )
    # An earlier release's role lacks this right, and must keep working.
    if not all([await api.allows("patch", client.EVENTS, namespace) for namespace in watched]):
        log.warning(
            "the operator may not patch events, so each repeat is a new Event; "
            "apply the RBAC in deploy/"
        )
