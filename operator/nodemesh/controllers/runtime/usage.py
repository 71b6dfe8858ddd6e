"""Asks hosts what their workloads use. Nothing is asked unless a user or Prometheus wants it."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.errors import NodemeshError
from nodemesh.planning.core.desired import Plan
from nodemesh.protocol.messages import Measure, Measured
from nodemesh.protocol.usage import WorkloadUsage

# Prometheus gives a scrape 10 s by default.
_TIMEOUT = 4
# Anyone who reaches the port may scrape, so hosts are asked no more often than this.
_REUSE_SECONDS = 2


class Measurement(NamedTuple):
    workloads: list[WorkloadUsage]
    time: float = 0  # By a clock of the host's own.


async def measure(agents: Agents, plan: Plan, node: Key) -> Measurement:
    """A host that runs nothing is not asked. The services' names are the plan's, not the host's."""
    session = agents.session(node)
    if session is None:
        raise NodemeshError(f"the agent of {node.name} is not connected")
    report, view = session.report, plan.desired.views.of(node.name)
    restarts = {key: state.restarts for key, state in report.instances.items() if not state.stopped}
    jobs = {
        key: max(0, run.attempts - 1)
        for key, state in report.runs.items()
        for run in state.runs
        if run.phase == "Running"
    }
    services = {
        key: workload.service
        for key in sorted(restarts | jobs)
        if (workload := view.get(f"private/duties/{key}"))
        and not getattr(view.get(f"services/{workload.service}"), "external", False)
    }
    if not services:
        return Measurement([])
    command = partial(
        Measure,
        instances=tuple(key for key in services if key not in jobs),
        jobs=tuple(key for key in services if key in jobs),
    )
    answer = await agents.ask(node, command, Measured, _TIMEOUT)
    restarts |= jobs
    workloads = [
        WorkloadUsage(service, key, node.name, key in jobs, restarts[key], answer.usage[key])
        for key, service in services.items()
        if key in answer.usage
    ]
    return Measurement(workloads, answer.time)


class UsageMetrics(Collector):
    """Each scrape shows what `refresh` has just measured, so a lost host has no figures."""

    def __init__(self, agents: Agents, plans: Plans) -> None:
        self._agents, self._plans = agents, plans
        self._measured: dict[Key, list[WorkloadUsage]] = {}
        self._lock = asyncio.Lock()
        self._fresh_until = 0.0

    async def refresh(self) -> None:
        async with self._lock:
            if time.monotonic() < self._fresh_until:
                return
            busy = {
                node: plan
                for cluster, plan in self._plans.items()
                for node in map(cluster.sibling, plan.desired.members)
                if (report := self._agents.report(node)) and (report.instances or report.runs)
            }
            found = await asyncio.gather(*(self._measure(*entry) for entry in busy.items()))
            self._measured = {node: some for node, some in zip(busy, found, strict=True) if some}
            self._fresh_until = time.monotonic() + _REUSE_SECONDS

    async def _measure(self, node: Key, plan: Plan) -> list[WorkloadUsage]:
        try:
            return (await measure(self._agents, plan, node)).workloads
        except NodemeshError:
            return []

    def collect(self) -> Iterator[Metric]:
        labels = ["namespace", "service", "instance_id", "node", "kind"]

        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"nodemesh_workload_{name}", meaning, labels=labels)

        def counter(name: str, meaning: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"nodemesh_workload_{name}", meaning, labels=labels)

        def allocatable(name: str, meaning: str) -> GaugeMetricFamily:
            name = f"nodemesh_node_allocatable_{name}"
            return GaugeMetricFamily(name, meaning, labels=["namespace", "node"])

        cpu = counter("cpu_seconds", "The processor time that it has used since it started.")
        cpu_limit = gauge("cpu_limit_cores", "Its limit of processor time.")
        memory = gauge("memory_bytes", "The memory that it uses, without inactive page cache.")
        memory_limit = gauge("memory_limit_bytes", "Its limit of memory.")
        processes = gauge("processes", "Its processes and threads.")
        process_limit = gauge("processes_limit", "Its limit of processes and threads.")
        restarts = counter("restarts", "Its restarts.")
        kills = counter("out_of_memory_kills", "Its processes that were killed for want of memory.")
        cores = allocatable("cpu_cores", "The processors that its workloads may use together.")
        room = allocatable("memory_bytes", "The memory that its workloads may use together.")
        for node, workloads in self._measured.items():
            if (report := self._agents.report(node)) is None:
                continue
            if report.allocatable:
                cores.add_metric(node, report.allocatable.millicores / 1000)
                room.add_metric(node, report.allocatable.memory)
            for one in workloads:
                kind, usage = "job" if one.job else "instance", one.usage
                names = [node.namespace, one.service, one.instance, node.name, kind]
                for family, value, unit in (
                    (cpu, usage.cpu_microseconds, 1e6),
                    (cpu_limit, usage.millicore_limit, 1000),
                    (memory, usage.memory, 1),
                    (memory_limit, usage.memory_limit, 1),
                    (processes, usage.processes, 1),
                    (process_limit, usage.process_limit, 1),
                    (restarts, one.restarts, 1),
                    (kills, usage.out_of_memory_kills, 1),
                ):
                    if value is not None:
                        family.add_metric(names, value / unit)
        yield from (cpu, cpu_limit, memory, memory_limit, processes, process_limit)
        yield from (restarts, kills, cores, room)
