"""The host deployments that this host has taken on. They come as orders, not in a revision."""

import asyncio
import logging
import shutil

from nodemesh.agent.core.subsystem import AgentContext, Handlers, Observation, Subsystem, end
from nodemesh.agent.features.deployments import job
from nodemesh.agent.features.deployments.job import FORMAT_VERSION, JobRecord, JobRunner
from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.deployments import VARIABLES_AND_CANCEL, Job, Order
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.messages import CancelDeployment, Deploy
from nodemesh.protocol.report import MAX_JOBS
from nodemesh.protocol.steps import Permission

log = logging.getLogger(__name__)


class Deployments(Subsystem):
    name = steps.DEPLOYMENTS
    version = VARIABLES_AND_CANCEL
    holds_user_data = True

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._allowed = Permission.HOST_DEPLOYMENTS in context.allowed
        self._folder = context.folder / "deployments"
        self._records: dict[str, JobRecord] = {}  # The most recent last.
        self._task: asyncio.Task[None] | None = None
        self._draining = False
        self._orders = asyncio.Lock()  # A cancellation waits for the order that came before it.
        for path in sorted(self._folder.glob("*.json"), key=lambda file: file.stat().st_mtime):
            loss = "that deployment may run again"
            if record := versioned_files.salvage(path, JobRecord, FORMAT_VERSION, loss):
                self._records[path.stem] = record
        self._post()

    def requests(self) -> Handlers:
        return {Deploy: lambda request: self.take(request.order), CancelDeployment: self.cancel}

    async def observe(self, wanted: Assignment) -> Observation:
        return Observation([])

    async def attend(self, wanted: Assignment) -> None:
        self.resume()

    def resume(self) -> None:
        """A job that broke the mesh and then rebooted the host must still be rolled back."""
        unfinished = next((entry for entry in self._records.values() if entry.job.running), None)
        idle = (self._task is None or self._task.done()) and not self._orders.locked()
        if unfinished and self._allowed and idle:
            runner = JobRunner(unfinished, self._save)
            self._task = self._context.start(lambda: self._finish(runner))

    async def drain(self) -> None:
        """A job goes on after the boot. A health check now would judge a host that is stopping."""
        self._draining = True
        await end(self._task)

    async def remove(self) -> str:
        """A command that is running is left to end: cutting it short could break the host."""
        await end(self._task)
        for name in (name for name in daemons.names() if name.startswith(job.DAEMON_PREFIX)):
            daemons.forget(name)
        for folder in (self._folder, job.RESULTS):
            shutil.rmtree(folder, ignore_errors=True)
        self._records.clear()
        self._post()
        return "no deployment is remembered"

    async def cancel(self, request: CancelDeployment) -> None:
        async with self._orders:
            record = self._records.get(request.name)
            last = record.job if record else None
            if last and last.revision == request.revision and last.running and not last.cancelled:
                await end(self._task)
                runner = JobRunner(self._records[request.name], self._save)
                runner.cancel()
                self._task = self._context.start(lambda: self._finish(runner))

    async def take(self, order: Order) -> None:
        async with self._orders:
            await self._take(order)

    async def _take(self, order: Order) -> None:
        if not self._allowed:
            raise HostError("the agent does not run with `--allow host-deployments`")
        if self._draining:
            raise HostError("the host is shutting down")
        last = self._records.get(order.name)
        if last and last.job.revision == order.revision:
            self._save(last)  # It had dropped out of the report.
            return
        if any(entry.job.running for entry in self._records.values()):
            raise HostError("another deployment is running")
        previous = last.good_revision if last else None
        record = JobRecord(FORMAT_VERSION, order, Job(order.revision, "applying"), previous)
        runner = JobRunner(record, self._save)
        self._task = asyncio.current_task()
        await runner.begin()
        self._task = self._context.start(lambda: self._finish(runner))

    async def _finish(self, runner: JobRunner) -> None:
        try:
            await runner.finish()
        except (HostError, OSError) as error:
            log.error("a deployment was interrupted, and will go on: %s", error)

    def _save(self, record: JobRecord) -> None:
        name = record.order.name
        versioned_files.write(daemons.private_folder(self._folder) / f"{name}.json", record)
        self._records.pop(name, None)
        self._records[name] = record
        log.info("deployment %s: %s", name, record.job.stage)
        self._post()

    def _post(self) -> None:
        recent = list(self._records.items())[-MAX_JOBS:]
        self._context.reporter.post(jobs={name: record.job for name, record in recent})
