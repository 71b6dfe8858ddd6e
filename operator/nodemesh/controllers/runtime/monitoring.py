"""The probe and metrics endpoints, and the metrics that are read off the clusters' statuses."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import Metric
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nodemesh.api.node import NodePhase
from nodemesh.api.upgrades import UpgradePhase
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.listeners import why_not_listening
from nodemesh.planning.status.conditions import READY, STALLED


class ClusterMetrics(Collector):
    """Only the leader has a loaded store, so only it reports clusters."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *more: str) -> GaugeMetricFamily:
            labels = ["namespace", "cluster", *more]
            return GaugeMetricFamily(f"nodemesh_cluster_{name}", meaning, labels=labels)

        ready = gauge("ready", "1 while the cluster is Ready.")
        stalled = gauge("stalled", "1 while its spec cannot be accepted.")
        revision = gauge("revision", "Its desired revision.")
        nodes = gauge("nodes", "Its members, by phase.", "phase")
        offline = gauge("nodes_unreachable", "Its members whose agent is not connected.")
        leaves = gauge("leaves_owed", "Former members whose hosts have yet to leave.")
        window = gauge("window_open", "1 while one of its maintenance windows is open.")
        halted = gauge("upgrades_halted", "1 while a failure halts the upgrade of its agents.")
        agents = gauge("agents", "Its agents, by whether they run the operator's release.", "state")
        for key, cluster in self._store.clusters.items():
            status, counts = cluster.status, cluster.status.nodes
            ready.add_metric(key, status.holds(READY))
            stalled.add_metric(key, status.holds(STALLED))
            revision.add_metric(key, status.desired_revision or 0)
            offline.add_metric(key, counts.total - counts.reachable if counts else 0)
            if status.maintenance_window:
                window.add_metric(key, status.maintenance_window.open)
            if upgrades := status.agent_upgrades:
                halted.add_metric(key, upgrades.phase is UpgradePhase.HALTED)
                for state in ("upgraded", "pending", "skipped"):
                    agents.add_metric([*key, state], getattr(upgrades, state))
            records = self._store.records.nodes.group(key).values()
            leaves.add_metric(key, sum(record.leave is not None for record in records))
            phases = Counter(node.status.phase for node in self._store.nodes.group(key).values())
            for phase in NodePhase:
                nodes.add_metric([*key, phase], phases[phase])
        yield from (ready, stalled, revision, nodes, offline, leaves, window, halted, agents)


class Monitor:
    def __init__(self) -> None:
        self.unready: str | None = "waiting for the Kubernetes API"
        self.before_scrape: list[Callable[[], Awaitable[None]]] = []
        self._show_metrics = make_aiohttp_handler()

    @asynccontextmanager
    async def serving(self, host: str | None, port: int) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get("/healthz", self._alive)
        app.router.add_get("/readyz", self._ready)
        app.router.add_get("/metrics", self._metrics)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = why_not_listening(error, port)
            message = f"cannot serve metrics: {cause}; choose another --metrics-port"
            raise NodemeshError(message) from None
        else:
            yield
        finally:
            await runner.cleanup()

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        for refresh in self.before_scrape:
            await refresh()
        return await self._show_metrics(request)

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _ready(self, _: web.Request) -> web.Response:
        if self.unready:
            raise web.HTTPServiceUnavailable(text=self.unready)
        return web.Response(text="ok")
