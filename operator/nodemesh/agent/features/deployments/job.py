"""Runs one revision of one host deployment, through agent restarts and reboots."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from nodemesh.agent.features.deployments import masking, process_tree
from nodemesh.agent.linux import daemons, init
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.errors import one_line
from nodemesh.protocol.codec import Value
from nodemesh.protocol.deployments import Job, Order
from nodemesh.waiting import wait_for_event

FORMAT_VERSION = 1
DAEMON_PREFIX = "deployment-"
RESULTS = daemons.RUN_FOLDER / "deployments"  # In /run, so they are gone after a reboot.
# The exit status must outlive the agent, which may be restarted by the command itself.
_SAVE_EXIT_STATUS = '(shift; "$@") </dev/null; echo $? > "$1"'
_SHUTDOWN_POLL = 1
_CHECK_EVERY = 2
_OUTPUT_LENGTH = 700
_LONGEST_CHARACTER = 4  # In bytes of UTF-8.


class JobRecord(Value):
    """What the host stores of a deployment: its last order, and how far that has got."""

    version: int
    order: Order
    job: Job
    previous: str | None = None  # The good revision before this one.

    @property
    def good_revision(self) -> str | None:
        return self.job.revision if self.job.stage == "done" else self.previous


class RebootedError(Exception):
    """The command was started in an earlier boot, and so its end was not seen."""


async def _shutting_down() -> bool:
    return init.shutdown_is_scheduled() or await init.is_shutting_down()


class JobRunner:
    """Each stage is saved before its command starts, so that none is ever run twice."""

    def __init__(self, record: JobRecord, save: Callable[[JobRecord], None]) -> None:
        self._record, self._order, self._save = record, record.order, save
        self._ended = asyncio.Event()
        self._daemon = Daemon(DAEMON_PREFIX + record.order.name, self._ended.set)
        self._result = daemons.private_folder(RESULTS) / record.order.name

    async def begin(self) -> None:
        self._result.write_text("")
        self._save(self._record)
        await self._start(self._order.apply)

    def cancel(self) -> None:
        """Have the next call of `finish` stop the command, and run no other."""
        job = replace(self._record.job, cancelled=True, message=self._state_if_stopped())
        self._record = replace(self._record, job=job)
        with contextlib.suppress(OSError):  # A full disk must not keep the command running.
            self._save(self._record)

    def _state_if_stopped(self) -> str:
        job, running = self._record.job, self._daemon.running
        if job.stage == "rollingBack":
            how = "was stopped before its end" if running else "may not have finished"
            return f"cancelled: the rollback {how}, after {job.message}"
        if job.stage == "checking":
            state = "apply had ended, and the health check had not passed yet"
        elif running:
            state = "apply was stopped before its end"
        else:
            state = "apply was no longer running, and the health check was not tried"
        return f"cancelled: {state}; nothing was rolled back"

    async def finish(self) -> None:
        if self._record.job.cancelled:
            await self._stop()
            await self._wait_out_shutdown()
            await self._advance(stage="failed")
        if self._record.job.stage == "applying":
            failure = None
            with contextlib.suppress(RebootedError):
                failure = await self._outcome(self._order.timeout)
            await self._wait_out_shutdown()
            await (self._fail(f"apply {failure}") if failure else self._advance(stage="checking"))
        if self._record.job.stage == "checking":
            if failure := await self._check():
                await self._fail(f"the health check {failure}")
            else:
                await self._advance(stage="done")
        if self._record.job.stage == "rollingBack":
            try:
                failure = await self._outcome(self._order.timeout)
                words = f"the rollback {failure[:200]}" if failure else "it was rolled back"
            except RebootedError:
                words = "the host rebooted during the rollback"
            message = f"{self._record.job.message}; {words}"
            await self._advance(stage="failed", message=message)

    async def _wait_out_shutdown(self) -> None:
        """If the command asked for a reboot, the host stays in flight until it is back."""
        await asyncio.sleep(_SHUTDOWN_POLL)
        deadline = time.monotonic() + self._order.timeout
        while await _shutting_down() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_SHUTDOWN_POLL)

    async def _advance(self, **changes: str) -> None:
        """On a full disk the job waits: going on unrecorded could run a command twice."""
        self._record = replace(self._record, job=replace(self._record.job, **changes))
        if not self._record.job.running and self._order.secret_variables:
            self._forget_secrets()
        while True:
            with contextlib.suppress(OSError):
                return self._save(self._record)
            await asyncio.sleep(_CHECK_EVERY)

    def _forget_secrets(self) -> None:
        """They are stored only for as long as a command may need them after a reboot."""
        order = replace(self._order, environment={}, secret_variables=())
        self._record = replace(self._record, order=order)
        daemons.forget(self._daemon.name)

    async def _fail(self, message: str) -> None:
        if self._order.rollback:
            self._result.write_text("")
            await self._advance(stage="rollingBack", message=message)
            await self._start(self._order.rollback)
        else:
            await self._advance(stage="failed", message=f"{message}; there is no rollback")

    async def _check(self) -> str | None:
        deadline, failure = time.monotonic() + self._order.timeout, None
        while self._order.health_check and (left := deadline - time.monotonic()) > 0:
            await self._start(self._order.health_check)
            if (failure := await self._outcome(max(left, _CHECK_EVERY))) is None:
                break
            await asyncio.sleep(_CHECK_EVERY)
        return failure

    async def _start(self, command: tuple[str, ...]) -> None:
        environment = {
            "HOME": "/root",
            **self._order.environment,
            "NODEMESH_DEPLOYMENT": self._order.name,
            "NODEMESH_REVISION": self._order.revision,
            "NODEMESH_PREVIOUS_REVISION": self._record.previous or "",
        }
        await self._daemon.remove()  # Its log too, which is to hold this command's output alone.
        self._result.write_text("")
        self._ended.clear()
        recorded = ["/bin/sh", "-c", _SAVE_EXIT_STATUS, "sh", str(self._result), *command]
        await self._daemon.start(recorded, "1", environment=environment)

    async def _outcome(self, timeout: float) -> str | None:
        """Wait for the command, and return how it failed."""
        if self._daemon.running and not await wait_for_event(self._ended, timeout):
            await self._stop()
            how = f"took longer than {self._order.timeout:g} s"
        else:
            try:
                status = self._result.read_text().strip()
            except FileNotFoundError:
                raise RebootedError from None
            applying = self._record.job.stage == "applying"  # It may have asked for the reboot.
            if status == "0" or (not status and applying and await _shutting_down()):
                return None
            how = f"ended with status {status}" if status else "was killed"
        return f"{how}: {await self._last_output() or 'no output'}"

    async def _stop(self) -> None:
        if leader := self._daemon.pid:
            await process_tree.stop(leader)
            await self._ended.wait()

    async def _last_output(self) -> str:
        output = await self._daemon.last_output(
            (_OUTPUT_LENGTH + masking.PIECE) * _LONGEST_CHARACTER
        )
        secrets = (self._order.environment[name] for name in self._order.secret_variables)
        return one_line(masking.masked_end(output, secrets, _OUTPUT_LENGTH))
