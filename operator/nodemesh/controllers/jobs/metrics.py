"""The metrics that are read off the jobs' statuses."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nodemesh.api.base import Truth
from nodemesh.api.job import JobPhase
from nodemesh.controllers.runtime.store import Store
from nodemesh.planning.jobs.status import ON_SCHEDULE
from nodemesh.planning.status.conditions import STALLED


class JobMetrics(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            # Prometheus keeps the label `job` for the target that it scrapes.
            return GaugeMetricFamily(
                f"nodemesh_job_{name}", meaning, labels=["namespace", "nodejob"]
            )

        failed = gauge("failed", "1 while its last run has failed, or its spec is refused.")
        overdue = gauge("overdue", "1 while a scheduled run was not seen to start.")
        success = gauge("last_success_timestamp_seconds", "When a run last succeeded.")
        for key, job in self._store.jobs.items():
            status, punctual = job.status, job.status.condition(ON_SCHEDULE)
            last = next((run.phase for run in status.history or () if run.finish_time), None)
            failed.add_metric(key, last is JobPhase.FAILED or status.holds(STALLED))
            overdue.add_metric(key, punctual is not None and punctual.status is Truth.FALSE)
            if status.last_success_time:
                success.add_metric(key, status.last_success_time.timestamp())
        yield from (failed, overdue, success)
