"""The stage of a cluster's plan that places instances, and records where."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.controllers.runtime.planning import OvertakenError, compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.services.exposed import Secrets, secrets_named
from nodemesh.planning.services.scheduling import HostView, Schedule
from nodemesh.planning.services.view import schedule_all, specs_of


async def read_secrets(
    store: Store, cluster: Key, services: Mapping[str, ServiceRecord]
) -> Secrets:
    specs = [spec for service in services.values() for spec in specs_of(service).values()]
    return await store.secrets.of(cluster, set().union(*map(secrets_named, specs)))


async def schedule(
    store: Store,
    cluster: Key,
    spec: NodeClusterSpec,
    services: Mapping[str, ServiceRecord],
    hosts: Mapping[str, HostView],
    secrets: Secrets,
) -> dict[str, Schedule]:
    schedules = await compute(schedule_all, services, hosts, secrets, datetime.now(UTC), spec)

    def save(name: str, record: ServiceRecord) -> ServiceRecord:
        if record != services[name]:
            raise OvertakenError
        return schedules[name].record

    changed = [name for name in services if schedules[name].record != services[name]]
    await store.records.services.update_all({cluster.sibling(n): partial(save, n) for n in changed})
    return schedules
