"""The stage of a cluster's plan that follows its quorum, and picks the quorum's next step."""

from datetime import UTC, datetime

from nodemesh.api.base import Key
from nodemesh.api.quorum import Quorum
from nodemesh.controllers.disruption.fleet import hosts_at_work
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import ClusterRecord, QuorumRecord
from nodemesh.planning.quorum.plan import QuorumPlan, Timers, plan_quorum
from nodemesh.planning.quorum.record import advance
from nodemesh.planning.services.scheduling import Hosts


def next_step(
    store: Store, key: Key, spec: Quorum, record: ClusterRecord, hosts: Hosts, previous: Plan | None
) -> tuple[QuorumRecord, QuorumPlan]:
    current = advance(record.quorum, spec, hosts, record.mesh_id)
    timers = previous.quorum.timers if previous and previous.quorum else Timers()
    busy, now = hosts_at_work(store, key, hosts), datetime.now(UTC)
    return current, plan_quorum(
        spec, current, hosts, record.mesh_id, busy, timers, now, record.quorum_refusal
    )
