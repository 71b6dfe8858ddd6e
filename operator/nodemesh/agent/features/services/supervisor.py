"""Keeps one instance running, and reports its health."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features import certificates
from nodemesh.agent.features.services import health, sandbox
from nodemesh.agent.features.services.overlap import OverlapGuard
from nodemesh.agent.linux import ports
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.programs import STOP_SECONDS
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.services import Workload, service_user
from nodemesh.protocol.steps import Permission
from nodemesh.waiting import wait_for_event

DAEMON_PREFIX = "instance-"
_FIRST_BACKOFF, _LAST_BACKOFF = 1, 60
# A run this long resets the backoff.
_STABLE_SECONDS = 60
_FIRST_CHECK = 0.2
_STARTING = "it is starting"


class InstanceSupervisor:
    """It works from its creation until its `task` is ended, which leaves the program running."""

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
        self.health_known = asyncio.Event()
        self._wake = asyncio.Event()
        self._ready, self._restarts, self._message = False, 0, _STARTING
        self.daemon = Daemon(DAEMON_PREFIX + key, self._wake.set)
        self.guard = OverlapGuard(self, all_instances)
        self.task = context.start(self._run)

    @property
    def state(self) -> InstanceState:
        retiring = self.wanted.instances[self.key].retiring
        return InstanceState(self._ready, retiring, self._restarts, self._message, self.guard.data)

    @property
    def workload(self) -> Workload:
        return self.wanted.mesh.private.workloads[self.key]

    @property
    def _external(self) -> bool:
        return self.key not in self.wanted.contained

    async def _run(self) -> None:
        if self._external:
            await self._check_health()
        backoff: float = _FIRST_BACKOFF
        while True:
            if obstacle := await self._obstacle():
                self.set_health(obstacle)
                await asyncio.sleep(_FIRST_BACKOFF)
                continue
            began = time.monotonic()
            try:
                await self._run_once()
                self.set_health("it has stopped")
                cause = await self.daemon.exit_reason()
            except (HostError, OSError) as error:
                cause = str(error)
            if time.monotonic() - began > _STABLE_SECONDS:
                backoff = _FIRST_BACKOFF
            self.set_health(f"it stopped, and is restarted after {backoff:g} s: {cause}")
            await asyncio.sleep(backoff)
            backoff, self._restarts = min(_LAST_BACKOFF, backoff * 2), self._restarts + 1

    async def _obstacle(self) -> str | None:
        if Permission.SERVICES not in self._context.allowed:
            with contextlib.suppress(HostError):
                await self.daemon.stop(STOP_SECONDS)
            return "the host does not allow services; run its agent with `--allow services`"
        if self.network_error and not self.daemon.running:
            return self.network_error
        if self.workload.program is None and not self.daemon.running:
            return "it cannot start until its Secrets are available"
        return None if self.daemon.running else await self.guard.obstacle()

    async def _run_once(self) -> None:
        workload, starts = self.workload, not self.daemon.running
        if workload.program and starts:
            identity = certificates.folder_of(self._context.folder, service_user(workload.service))
            command, script = sandbox.launch(
                self.key, workload, workload.program, self.wanted, identity
            )
            await self.daemon.start(command, self.key, script)
            self.set_health(self._message if self._restarts else _STARTING)
        guarding = asyncio.create_task(self._kill_on_overlap())
        try:
            if starts:  # With no port to check, it must stay up for one interval.
                await self._pause(_FIRST_CHECK if workload.check.port else workload.check.interval)
            await self._check_health()
        finally:
            guarding.cancel()

    async def _kill_on_overlap(self) -> None:
        """It is killed at once, since a slow stop could write to the other one's files."""
        await self.guard.until_it_must_stop()
        await self.daemon.stop(0)

    async def _check_health(self) -> None:
        """Check its health for as long as it runs: often at first, then at its interval."""
        failures, pause, me = 0, _FIRST_CHECK, self.wanted.me
        source = me.address if self._external else me.workload_gateway
        while self._external or self.daemon.running:
            check, address = self.workload.check, self.wanted.instances[self.key].address
            problem = self.network_error or ports.diverted(self.wanted, address, check.port)
            problem = problem or await health.probe(check, address, source)
            if not (problem or self._ready):
                # The report that first calls it healthy must also say whether it has data.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.guard.scan(), check.timeout)
            failures = failures + 1 if problem else 0
            # Just after a restart, the cause of the crash is more useful than a refused port.
            crashing = problem and pause < check.interval and self._restarts
            if not crashing and (not problem or not self._ready or failures >= check.failures):
                self.set_health(problem)
            pause = check.interval if self._ready else min(check.interval, pause * 1.5)
            await self._pause(pause)

    async def _pause(self, seconds: float) -> None:
        if self._external or self.daemon.running:
            self._wake.clear()
            await wait_for_event(self._wake, seconds)

    def set_health(self, problem: str | None) -> None:
        """None means that it is ready."""
        self._ready, self._message = problem is None, one_line(problem or "", 400)
        self.health_known.set()
        self.on_change()
