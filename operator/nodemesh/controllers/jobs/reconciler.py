"""Reconciles a NodeJob: records its spec for its cluster's plan, and writes its status."""

from collections.abc import Callable
from datetime import UTC, datetime

from nodemesh.api.base import Key
from nodemesh.api.job import JobPhase, NodeJob, NodeJobStatus
from nodemesh.controllers.runtime import finalizers
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core import references
from nodemesh.planning.jobs import history
from nodemesh.planning.jobs.changes import holds_spec, with_spec
from nodemesh.planning.jobs.records import JobRecord
from nodemesh.planning.jobs.status import Observed, describe_job
from nodemesh.planning.services.limits import size_errors
from nodemesh.planning.status.conditions import (
    Finding,
    Problem,
    behind,
    reconciling,
    stalled,
    unready,
)

_PAUSE = 0.1
_RECONNECT_SECONDS = 2


class JobReconciler:
    def __init__(
        self, store: Store, agents: Agents, plans: Plans, replan: Callable[[Key], None]
    ) -> None:
        self.loop = ReconcileLoop("NodeJob", self._reconcile, store.jobs, lambda _: _PAUSE)
        self._store, self._agents, self._plans, self._replan = store, agents, plans, replan
        store.jobs.listeners.append(lambda key, _old, _new: self.loop.wake(key))
        store.records.services.listeners.append(lambda key, _old, _new: self._volumes_changed(key))
        plans.listeners.append(lambda key, _old, _new: self._wake_all(key))

    def _wake_all(self, cluster: Key) -> None:
        for name in self._store.jobs.group(cluster):
            self.loop.wake(cluster.sibling(name))

    def _volumes_changed(self, key: Key) -> None:
        """The record of a job's volumes names no cluster, so no plan would notice its change."""
        if "." in key.name:
            jobs = self._store.records.jobs.items()
            for cluster in {r.cluster for k, r in jobs if k.namespace == key.namespace}:
                self._replan(key.sibling(cluster or ""))

    async def _reconcile(self, key: Key) -> float | None:
        store = self._store
        job = store.jobs.get(key)
        if job is None or job.deleting:
            return None
        cluster = store.clusters.get(key.sibling(job.spec.cluster))
        # A record that its spec filled would have no room for the runs.
        excess = next((f"the spec {error}" for _, error in size_errors(job.spec)), None)
        too_large = Problem("SpecTooLarge", excess) if excess else None
        try:
            if not await finalizers.is_claimed(store.jobs, job):
                return finalizers.CLAIM_SECONDS
            if cluster and not (cluster.deleting or job.invalid or too_large):
                now = datetime.now(UTC)
                await store.records.jobs.update(key, lambda old: with_spec(old, job, now))
        except RefusedError as error:
            await self._publish(job, error.problem("the spec is not applied"))
            return RETRY_REFUSED
        return await self._publish(job, too_large)

    def _overriding(self, job: NodeJob, refusal: Problem | None) -> list[Finding] | None:
        """Why the present spec is not in force. None means that the plan for it is on its way."""
        key = job.key.sibling(job.spec.cluster)
        plan, stall = self._plans.get(key), self._plans.stalls.get(key)
        if job.invalid:
            return stalled("InvalidSpec", job.invalid)
        if refusal:
            return refusal.findings()
        if self._store.clusters.get(key) is None:
            return reconciling(
                "ClusterNotFound", f"there is no NodeCluster {key.name} in this namespace"
            )
        if stall:
            return behind(stall)
        if plan and plan.suspended:
            return unready("Suspended", "the cluster is suspended")
        schedule = plan.jobs.get(job.metadata.name) if plan else None
        return [] if schedule and holds_spec(schedule.record, job) else None

    async def _publish(self, read: NodeJob, refusal: Problem | None = None) -> float | None:
        """Return the seconds until the job's next run would be late."""
        key, job = read.key, self._store.jobs.get(read.key)
        if job is None or job.deleting or job.metadata.generation != read.metadata.generation:
            return None
        if (overriding := self._overriding(job, refusal)) is None:
            return None
        plan, record = self._plans.get(key.sibling(job.spec.cluster)), self._store.records.jobs[key]
        schedule = plan.jobs.get(key.name) if plan else None
        if record.cluster != job.spec.cluster:
            record = JobRecord()
        host = key.sibling(record.placement.node) if record.placement else None
        report = self._agents.report(host) if host else None
        current = job.status.observed_generation == job.metadata.generation
        if host and report is None and current and self._agents.presence.reachable(host):
            return _RECONNECT_SECONDS  # The host is reconnecting, and its last report stands.
        seen = Observed(history.with_report(record, report), schedule, report, datetime.now(UTC))
        unknown = plan.unknown_nodes(job.spec) if plan and not job.invalid else None
        status = describe_job(job, seen, overriding, references.as_findings(unknown))
        await self._store.jobs.write_status(job, status)
        self._announce(job, status)
        return (
            (seen.late_at - seen.now).total_seconds() if seen.late_at and not seen.is_late else None
        )

    def _announce(self, job: NodeJob, status: NodeJobStatus) -> None:
        known = {run.id for run in job.status.history or () if run.finish_time}
        for run in reversed(status.history or ()):
            if run.id in known or run.finish_time is None:
                continue
            if run.phase is JobPhase.FAILED:
                message = f"the run {run.id} failed on {run.node}: {run.message}"
                self._store.events.warning(job, "RunFailed", message)
            else:  # With no ID in it, a frequent job's successes are counted in one Event.
                self._store.events.normal(job, "RunSucceeded", f"a run succeeded on {run.node}")
