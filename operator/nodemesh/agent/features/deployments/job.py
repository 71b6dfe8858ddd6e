"""Runs one revision of one host deployment, through agent restarts and reboots."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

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
_SAVE_EXIT_STATUS = (
    'result=$1; shift; "$@" </dev/null; echo $? > "$result.new"; mv "$result.new" "$result"'
)
_SHUTDOWN_POLL = 1
_CHECK_EVERY = 2
_OUTPUT_BYTES = 700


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

    async def finish(self) -> None:
        if self._record.job.stage == "applying":
            failure = None
            with contextlib.suppress(RebootedError):
                failure = await self._outcome(self._order.timeout)
            await asyncio.sleep(_SHUTDOWN_POLL)
            deadline = time.monotonic() + self._order.timeout
            while await _shutting_down() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_SHUTDOWN_POLL)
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

    async def _advance(self, **changes: str) -> None:
        """On a full disk the job waits: going on unrecorded could run a command twice."""
        self._record = replace(self._record, job=replace(self._record.job, **changes))
        while True:
            with contextlib.suppress(OSError):
                return self._save(self._record)
            await asyncio.sleep(_CHECK_EVERY)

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
            await self._daemon.stop()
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
        return f"{how}: {one_line(await self._daemon.last_output(_OUTPUT_BYTES)) or 'no output'}"
