"""The health checks of one instance, and what follows from them."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from http import HTTPStatus
from ipaddress import IPv4Address

import aiohttp
from yarl import URL

from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import stopping
from nodemesh.agent.workloads.process import Process
from nodemesh.errors import one_line
from nodemesh.protocol.services import Check

_SHORTEST_PAUSE, _SHORTEST_COMMAND_PAUSE = 0.03, 0.2
_KEPT_OUTPUT = 1000


def pause(check: Check, watched: float, *, ready: bool) -> float:
    """The time to the next check. One that is starting is seen to be up within a fifth more."""
    shortest = _SHORTEST_COMMAND_PAUSE if check.command else _SHORTEST_PAUSE
    return check.interval if ready else min(check.interval, max(shortest, watched / 5))


@dataclass
class Verdict:
    """Counts the failed checks of one start."""

    was_healthy: bool = False
    failures: int = 0
    failing_since: float | None = None  # Only of failures that count toward a restart.

    def note(self, problem: str | None, *, counts: bool, age: float, check: Check) -> None:
        self.failures = self.failures + 1 if problem else 0
        self.was_healthy = self.was_healthy or not problem
        started = self.was_healthy or (check.start_period is not None and age > check.start_period)
        if problem and counts and started:
            self.failing_since = self.failing_since or time.monotonic()
        else:
            self.failing_since = None

    def hangs(self, check: Check) -> bool:
        if self.failing_since is None or self.failures < check.failures:
            return False
        return time.monotonic() - self.failing_since >= check.restart_after


async def run_command(check: Check, process: Process) -> str | None:
    """Return what is wrong, or None if the instance is healthy."""
    name = one_line(check.command[0], 60)
    try:
        running = await asyncio.create_subprocess_exec(
            *process.exec_command(check.command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env={},
            start_new_session=True,
        )
    except (HostError, OSError) as error:
        return f"the check {name} cannot be run: {error}"
    assert running.stdout is not None
    output = b""
    try:
        async with asyncio.timeout(check.timeout):
            while data := await running.stdout.read(65536):
                output = (output + data)[-_KEPT_OUTPUT:]
            await running.wait()
    except TimeoutError:
        if running.returncode is None:  # Otherwise it left a process that has its output open.
            return f"the check {name} did not finish within {check.timeout:g} s"
    finally:
        if running.returncode is None:
            stopping.kill_tree(running.pid)
            with contextlib.suppress(ProcessLookupError):
                running.kill()
    if running.returncode == 0:
        return None
    last = one_line(output.decode(errors="replace").strip().rpartition("\n")[2], 200)
    return f"the check {name} exited with {running.returncode}" + (f": {last}" if last else "")


async def probe(check: Check, address: IPv4Address, source: IPv4Address) -> str | None:
    """Return what is wrong, or None if the instance is healthy."""
    if check.port is None:
        return None
    local = (str(source), 0)
    try:
        async with asyncio.timeout(check.timeout):
            if check.path is None:
                _, writer = await asyncio.open_connection(
                    str(address), check.port, local_addr=local
                )
                writer.close()
                return None
            url = URL(f"http://{address}:{check.port}{check.path}", encoded=True)
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=local)) as http,
                http.get(url, allow_redirects=False) as response,
            ):
                await response.content.readany()
                healthy = HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
                return None if healthy else f"GET {check.path} answered {response.status}"
    except TimeoutError:
        return f"port {check.port} did not answer within {check.timeout:g} s"
    except (OSError, aiohttp.ClientError) as error:
        number = getattr(error, "errno", None)
        return f"port {check.port}: {os.strerror(number) if number else one_line(str(error), 100)}"
