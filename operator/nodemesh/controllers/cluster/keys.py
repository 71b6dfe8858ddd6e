"""The last stage of a cluster's plan, which moves the rotation of its keys on.

What it records reaches the views in the next round, which it asks for at once.
"""

from dataclasses import replace as with_fields
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from nodemesh.api.cluster import NodeCluster
from nodemesh.api.ingress import TlsMode
from nodemesh.api.keys import KeyName, KeyStage
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.planning import compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.kube.keyring import Keyring
from nodemesh.planning.core.desired import Desired
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.keys import stages
from nodemesh.planning.keys.hosts import Fleet
from nodemesh.planning.keys.plan import Circumstances, KeyPlan, plan_key
from nodemesh.planning.keys.stages import Rotation

_EVENTS = {
    KeyStage.TRUSTING: ("KeyRotationStarted", "is made, and hosts are told to trust it"),
    KeyStage.SWITCHING: ("KeyRotationSwitching", "is trusted, and hosts are told to use it"),
    KeyStage.RETIRING: ("KeyRotationRetiring", "is used, and hosts are told to refuse the old one"),
    KeyStage.STABLE: ("KeyRotated", "has replaced the old one"),
}


class Outcome(NamedTuple):
    plans: dict[KeyName, KeyPlan]
    recheck: datetime | None


def _plan_all(rotations: dict[KeyName, Rotation], around: Circumstances) -> dict[KeyName, KeyPlan]:
    return {name: plan_key(name, rotation, around) for name, rotation in rotations.items()}


def _has_outside_clients(store: Store, cluster: NodeCluster) -> bool:
    sites = (service.spec.ingress for service in store.services.group(cluster.key).values())
    return any(site and site.tls.mode is TlsMode.INTERNAL for site in sites)


async def rotate(
    store: Store,
    agents: Agents,
    cluster: NodeCluster,
    keyring: Keyring,
    sources: Sources,
    desired: Desired,
    *,
    suspended: bool,
) -> Outcome:
    annotations, now = cluster.metadata.annotations, datetime.now(UTC)
    asked = stages.requested_keys(annotations, keyring.requests)
    rotations = {
        name: replace(rotation, requested=rotation.requested or name in asked)
        for name, rotation in keyring.rotations.items()
    }
    hosts, spec = agents.hosts(cluster.key, sources.hosts), sources.spec.keys
    around = Circumstances(
        Fleet(hosts, desired.views, spec.offline_after, now),
        spec,
        desired.position.revision,
        store.records.clusters[cluster.key].last_removal,
        _has_outside_clients(store, cluster),
        "the cluster is suspended" if suspended else None,
        keyring.orders,
    )
    plans = await compute(_plan_all, rotations, around)
    following = {name: plan.next for name, plan in plans.items()}
    if following == keyring.rotations and not asked:
        return Outcome(plans, min(filter(None, (p.recheck for p in plans.values())), default=None))
    requests = {**keyring.requests, **stages.requests_in(annotations)}
    try:
        text = keyring.advanced(cluster.key, following, requests)
        await store.keyrings.save(sources.mesh_id, text)
    except RefusedError as error:
        refused = with_fields(around, obstacle=f"the keys cannot be stored: {error}")
        return Outcome(_plan_all(rotations, refused), now + timedelta(seconds=RETRY_REFUSED))
    for name, rotation in following.items():
        if rotation.stage is not rotations[name].stage:
            reason, news = _EVENTS[rotation.stage]
            if rotation.stage is KeyStage.TRUSTING:
                news += ", on request" if rotations[name].requested else ", as a host was removed"
            store.events.normal(cluster, reason, f"the {name} key {rotation.generation} {news}")
    return Outcome(plans, now)
