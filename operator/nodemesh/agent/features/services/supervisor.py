"""Keeps one instance running, and says how it is."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from nodemesh.agent.features import certificates
from nodemesh.agent.features.services import health, sandbox
from nodemesh.agent.features.services.overlap import Guard
from nodemesh.agent.linux import ports
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.services import STOP_SECONDS, Workload, service_user
from nodemesh.waiting import wait_for_event

DAEMON_PREFIX = "instance-"
_FIRST_BACKOFF, _LAST_BACKOFF = 1, 60
# A run this long resets the backoff.
_STABLE_SECONDS = 60
_FIRST_CHECK = 0.2
_STARTING = "it is starting"


class InstanceSupervisor:
    def __init__(
        self,
        key: str,
        wanted: Assignment,
        folder: Path,
        changed: Callable[[], None],
        *,
        everyone: Callable[[], Iterable["InstanceSupervisor"]],
        allowed: bool,
    ) -> None:
        self.wanted = wanted
        self.judged = asyncio.Event()
        self.key, self._folder, self._changed, self._allowed = key, folder, changed, allowed
        self._wake = asyncio.Event()
        self._ready, self._restarts, self._message = False, 0, _STARTING
        self.daemon = Daemon(DAEMON_PREFIX + key, self._wake.set)
        self.guard = Guard(self, everyone, changed)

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

    async def run(self) -> None:
        if self._external:
            await self._watch(_FIRST_CHECK)
        backoff: float = _FIRST_BACKOFF
        while True:
            if obstacle := await self._obstacle():
                self._say(obstacle)
                await asyncio.sleep(_FIRST_BACKOFF)
                continue
            began = time.monotonic()
            try:
                await self._run_once()
                self._say("it has stopped")
                cause = await self.daemon.exit_reason()
            except (HostError, OSError) as error:
                cause = str(error)
            if time.monotonic() - began > _STABLE_SECONDS:
                backoff = _FIRST_BACKOFF
            self._say(f"it stopped, and is restarted after {backoff:g} s: {cause}")
            await asyncio.sleep(backoff)
            backoff, self._restarts = min(_LAST_BACKOFF, backoff * 2), self._restarts + 1

    def dismiss(self, why: str = "it is stopping") -> None:
        """It is reported until it has stopped, which a successor on another host waits for."""
        self._say(why)

    async def _obstacle(self) -> str | None:
        if not self._allowed:
            with contextlib.suppress(HostError):
                await self.daemon.stop(STOP_SECONDS)
            return "the host does not allow services; run its agent with `--allow services`"
        if self.workload.program is None and not self.daemon.running:
            return "it cannot start until its Secrets are available"
        return None if self.daemon.running else await self.guard.obstacle()

    async def _run_once(self) -> None:
        workload, starts = self.workload, not self.daemon.running
        if workload.program and starts:
            identity = certificates.folder_of(self._folder, service_user(workload.service))
            command, script = sandbox.launch(
                self.key, workload, workload.program, self.wanted, identity
            )
            await self.daemon.start(command, self.key, script)
            self._say(self._message if self._restarts else _STARTING)
        guarding = asyncio.create_task(self._give_way())
        try:
            if starts:  # With no port to ask, it must at least last for a while.
                await self._pause(_FIRST_CHECK if workload.check.port else workload.check.interval)
            await self._watch(_FIRST_CHECK)
        finally:
            guarding.cancel()

    async def _give_way(self) -> None:
        """It gets no time to stop, in which it could write to what the other one is using."""
        await self.guard.until_displaced()
        await self.daemon.stop(0)

    async def _watch(self, pause: float) -> None:
        """Check its health for as long as it runs: often at first, then at its interval."""
        failures, me = 0, self.wanted.me
        source = me.address if self._external else me.workload_gateway
        while self._external or self.daemon.running:
            check, address = self.workload.check, self.wanted.instances[self.key].address
            complaint = ports.diverted(self.wanted, address, check.port)
            complaint = complaint or await health.complaint(check, address, source)
            if not (complaint or self._ready):
                # The report that first calls it healthy must also say whether it has data.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.guard.look(), check.timeout)
            failures = failures + 1 if complaint else 0
            # Why it last stopped says more than that its successor is not listening yet.
            crashing = complaint and pause < check.interval and self._restarts
            if not crashing and (not complaint or not self._ready or failures >= check.failures):
                self._say(complaint)
            pause = check.interval if self._ready else min(check.interval, pause * 1.5)
            await self._pause(pause)

    async def _pause(self, seconds: float) -> None:
        if self._external or self.daemon.running:
            self._wake.clear()
            await wait_for_event(self._wake, seconds)

    def _say(self, complaint: str | None) -> None:
        self._ready, self._message = complaint is None, one_line(complaint or "", 400)
        self.judged.set()
        self._changed()
