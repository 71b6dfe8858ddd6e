"""Keeps one instance running, or stops it, and reports its health."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from nodemesh import procfs
from nodemesh.agent.core.subsystem import AgentContext, end
from nodemesh.agent.features.services import health, listeners
from nodemesh.agent.features.services.overlap import OverlapGuard
from nodemesh.agent.linux import ports
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import inherited, records, remembered
from nodemesh.agent.workloads.process import Process, obstacle
from nodemesh.errors import one_line, some
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.programs import Program, Stop
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.services import Workload
from nodemesh.protocol.steps import Permission
from nodemesh.waiting import wait_for_event

log = logging.getLogger(__name__)

_FIRST_BACKOFF, _LAST_BACKOFF = 1, 60
# A run this long resets the backoff.
_STABLE_SECONDS = 60
_MOST_OUTDATED = 16
_STARTING, _STOPPING = "it is starting", "it is stopping"


class InstanceSupervisor:
    """It works from its creation until `pause`, which leaves the program running."""

    def __init__(
        self,
        key: str,
        wanted: Assignment,
        context: AgentContext,
        on_change: Callable[[], None],
        all_instances: Callable[[], Iterable["InstanceSupervisor"]],
    ) -> None:
        self.key, self.wanted, self.on_change, self._context = key, wanted, on_change, context
        self.network_error: str | None = None
        self.runtime_error: str | None = None
        self.health_known = asyncio.Event()
        self._wake = asyncio.Event()
        self._ready, self._restarts, self._message, self._stopped = False, 0, _STARTING, False
        self._last_exit = ""
        self._hung: str | None = None  # Why it is being restarted.
        inherited.adopt(records.INSTANCE + key, self.workload.service, self.workload.program)
        self.process = Process(records.INSTANCE + key, self._wake.set)
        self.guard = OverlapGuard(self, all_instances)
        self._task = context.start(self._run)

    @property
    def state(self) -> InstanceState:
        return InstanceState(
            self._ready,
            self.wanted.instances[self.key].retiring,
            self._restarts,
            self._message,
            self.guard.data,
            self._stopped and self.workload.stopping,
            self._outdated(),
            last_exit=self._last_exit,
            warning=self._warning(),
        )

    @property
    def workload(self) -> Workload:
        return self.wanted.mesh.private.workloads[self.key]

    @property
    def program(self) -> Program | None:
        return remembered.program(self._context.folder, self.key, self.workload)

    @property
    def age(self) -> float:
        return procfs.age(pid) if (pid := self.process.pid) else 0

    @property
    def external(self) -> bool:
        return self.key not in self.wanted.contained

    async def follow(self, wanted: Assignment) -> None:
        earlier, self.wanted = self.workload, wanted
        # A shorter grace period is the way to end a stop that takes too long.
        changed_stop = earlier.stopping and not self._stopped and self.workload.stop != earlier.stop
        if self.workload.stopping != earlier.stopping or changed_stop:
            self._stopped = False
            await self.pause(_STOPPING if self.workload.stopping else _STARTING)
            self._task = self._context.start(self._run)
        elif not (self._ready or self.process.running):
            self._wake.set()  # What it waits for may have come.

    async def pause(self, message: str) -> None:
        self._task.cancel()
        self.set_health(message)
        await end(self._task)

    def wake(self) -> None:
        self._wake.set()

    def set_health(self, problem: str | None) -> None:
        """None means that it is ready."""
        health = problem is None, one_line(problem or "", 400)
        if health != (self._ready, self._message) or not self.health_known.is_set():
            self._ready, self._message = health
            self.health_known.set()
            self.on_change()

    def _warning(self) -> str:
        if self.runtime_error and self.process.running:
            return one_line(f"it could not start again: {self.runtime_error}", 300)
        if not ((record := self.process.record) and record.unkept):
            return ""
        paths = one_line(some(list(record.unkept), 3), 150)
        return (
            f"its image keeps data in {paths}, which is lost at each restart; "
            "to keep it, add a volume with that mountPath"
        )

    def _outdated(self) -> tuple[str, ...]:
        program, record = self.workload.program, self.process.record
        if not (program and record) or record.exit:
            return ()
        changed = (
            s for s, digest in program.sources.items() if record.sources.get(s, digest) != digest
        )
        return tuple(sorted(changed)[:_MOST_OUTDATED])

    async def _run(self) -> None:
        if self.workload.stopping:
            await self._stop()
        elif self.external:
            await self._check_health()
        else:
            await self._keep_running()

    async def _stop(self) -> None:
        self.set_health(_STOPPING)
        while True:
            try:
                await self.process.stop(self.workload.stop)
                break
            except HostError as error:
                self.set_health(f"{_STOPPING}: {error}")
        self._stopped = True
        self.set_health("it has stopped")
        await self.process.exit()

    async def _keep_running(self) -> None:
        backoff: float = _FIRST_BACKOFF
        if self.process.started and not self.process.running:
            self._last_exit = (await self.process.exit()).reason
        while True:
            self._wake.clear()
            if problem := await self._obstacle():
                self.set_health(problem)
                await wait_for_event(self._wake, _FIRST_BACKOFF)
                continue
            began, self._hung = time.monotonic(), None
            try:
                await self._run_once()
                self.set_health(self._hung or "it has stopped")
                reason = (await self.process.exit()).reason
                cause = self._last_exit = self._hung or reason
            except HostError as error:
                cause = str(error)
            if time.monotonic() - began > _STABLE_SECONDS:
                backoff = _FIRST_BACKOFF
            self.set_health(f"it stopped, and is restarted after {backoff:g} s: {cause}")
            await asyncio.sleep(backoff)
            backoff, self._restarts = min(_LAST_BACKOFF, backoff * 2), self._restarts + 1

    async def _obstacle(self) -> str | None:
        if Permission.SERVICES not in self._context.allowed:
            with contextlib.suppress(HostError):
                await self.process.stop(self.workload.stop)
        if self.process.running:
            return None
        return (
            self.network_error
            or obstacle(self.key, self.wanted, self._context)
            or await self.guard.obstacle()
        )

    async def _run_once(self) -> None:
        starts = not self.process.running
        if starts:
            self.set_health(self._message if self._restarts else _STARTING)
            await self.process.start(self.key, self.wanted, self._context)
            self.on_change()
        elif (record := self.process.record) and record.stop_began:
            # A stop was cut short, so the program has had its signal.
            self.set_health(_STOPPING)
            await self.process.stop(self.workload.stop)
            return
        guarding = asyncio.create_task(self._kill_on_overlap())
        try:
            check = self.workload.check
            if starts and not (check.port or check.command):
                await self._pause(check.interval)  # With nothing to check, it must stay up.
            await self._check_health()
        finally:
            guarding.cancel()
        if self._hung:
            log.warning("the instance %s is restarted: %s", self.key, self._hung)
            self.set_health(f"it is being restarted: {self._hung}")
            await self.process.stop(self.workload.stop)

    async def _kill_on_overlap(self) -> None:
        """It is killed at once, since a slow stop could write to the other one's files."""
        await self.guard.until_it_must_stop()
        await self.process.stop(Stop(seconds=0))

    async def _probe(self) -> tuple[str | None, bool]:
        """What is wrong, and whether a restart of the program might mend that."""
        check, address = self.workload.check, self.wanted.instances[self.key].address
        if problem := self.network_error or ports.diverted(self.wanted, address, check.port):
            return problem, False
        if check.command:
            return await health.run_command(check, self.process), True
        source = self.wanted.me.address if self.external else self.wanted.me.workload_gateway
        problem, answered = await health.probe(check, address, source)
        if not answered and check.port and (pid := self.process.pid):
            found = await asyncio.to_thread(listeners.of_instance, pid, address, check.port)
            problem = f"{problem}; {found}" if found else problem
        return problem, not self.external and (check.restart_on_status or not answered)

    async def _check_health(self) -> None:
        """Check its health for as long as it runs, or until it is found to hang."""
        record = self.process.record
        verdict = health.Verdict(was_healthy=bool(record and record.was_healthy))
        began = time.monotonic()
        while self.external or self.process.running:
            check = self.workload.check
            problem, counts = await self._probe()
            if not (problem or self._ready):
                # The report that first calls it healthy must also say whether it has data.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.guard.scan(), check.timeout)
                records.update(self.process.name, was_healthy=True)
            if not (self.external or self.process.running):
                return
            verdict.note(problem, counts=counts, age=self.age, check=check)
            if verdict.hangs(check):
                self._hung = f"it failed every check for {check.restart_after:g} s: {problem}"
                return
            # Just after a restart, the cause of the crash is more useful than a refused port.
            watched = time.monotonic() - began
            crashing = problem and self._restarts and not self._ready and watched < check.interval
            if not crashing and (
                not (problem and self._ready) or verdict.failures >= check.failures
            ):
                self.set_health(problem)
            await self._pause(health.pause(check, watched, ready=self._ready))

    async def _pause(self, seconds: float) -> None:
        if self.external or self.process.running:
            self._wake.clear()
            await wait_for_event(self._wake, seconds)
