"""Switches to a new release, watches its trial, and takes it back if it fails.

It runs as a service of its own, from the old release, so nothing here depends on the new one. If
it is started again after it has begun, as after a power cut, it takes the new release back.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time

from msgspec.structs import replace
from yarl import URL

from nodemesh import logs, syscalls
from nodemesh.agent.connection.gateway import GatewayClient
from nodemesh.agent.connection.identity import Credentials
from nodemesh.agent.install import installation
from nodemesh.agent.linux import init, programs
from nodemesh.agent.linux.init import AGENT_UNIT
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.process import STATE_FOLDER
from nodemesh.agent.upgrade import guard_unit, record, trial
from nodemesh.agent.upgrade.record import Record
from nodemesh.agent.upgrade.stored_files import Snapshot
from nodemesh.errors import NodemeshError, exit_on_error, one_line

log = logging.getLogger("nodemesh.agent.upgrade.guard")  # Its `__name__` is `__main__`.

_SNAPSHOT = Snapshot(record.FOLDER)
_STOP_SECONDS = 10
_GATEWAY_SECONDS = 10
_OUTPUT_LINES, _OUTPUT_LIMIT = 10, 2000
_CUT_SHORT = "the host went down, or the guard was stopped, before the new agent's trial had ended"


async def run() -> None:
    with installation.locked():
        upgrade = record.read()
        if upgrade and upgrade.attempt.stage == "trying":
            if upgrade.begun:
                upgrade = await _take_back(upgrade.at("interrupted", _CUT_SHORT))
            else:
                init.report_ready()  # The agent cannot start before that.
                upgrade = await _try_release(upgrade)
        init.report_ready()
        await init.systemctl("start", AGENT_UNIT)
        _SNAPSHOT.discard()
        trial.forget()
        if upgrade and upgrade.attempt.stage == "done":
            installation.settle(upgrade.old_release)
        else:
            installation.prune()
        await guard_unit.remove()


async def _try_release(upgrade: Record) -> Record:
    """Return the record as it was stored at the end."""
    if installation.current() != upgrade.old_release.resolve():
        return _end(upgrade.at("interrupted", record.INSTALLED_BY_HAND))
    record.write(upgrade := replace(upgrade, begun=True))
    try:
        await init.systemctl("stop", AGENT_UNIT)
        _SNAPSHOT.take()
        trial.forget()
        installation.switch_to(upgrade.new_release)
        installation.prepare_switch_to(upgrade.old_release)
    except (NodemeshError, OSError) as error:
        return await _take_back(upgrade.at("failed", f"cannot switch to it: {error}"))
    log.info("trying %s for up to %d s", upgrade.new_release, upgrade.timeout)
    since = time.time()
    if (failure := await _watch(upgrade)) is None:
        return _end(upgrade.at("done"))
    attempt = replace(failure.attempt, output=await _output(since))
    return await _take_back(replace(failure, attempt=attempt))


async def _watch(upgrade: Record) -> Record | None:
    """Start the new agent. Return how its trial failed, if it did."""
    deadline = time.monotonic() + upgrade.timeout
    with contextlib.suppress(HostError):  # Its state says more than this error.
        await init.systemctl("start", AGENT_UNIT)
    restarts = (await init.agent_properties("NRestarts"))["NRestarts"]
    while True:
        facts = await init.agent_properties("SubState", "NRestarts", "ExecMainStatus", "StatusText")
        if facts["SubState"] in ("auto-restart", "failed") or facts["NRestarts"] != restarts:
            cause = f"the new agent ended with status {facts['ExecMainStatus']}"
            return upgrade.at("rolledBack", cause)
        if facts["SubState"] == "dead" and time.monotonic() > deadline:
            return upgrade.at("interrupted", "the new agent was stopped by hand")
        progress = trial.read()
        if progress and not progress.problem and facts["SubState"] == "running":
            return None
        if time.monotonic() > deadline:
            return await _judge_lateness(upgrade, progress, facts["StatusText"])
        await asyncio.sleep(trial.POLL_SECONDS)


async def _judge_lateness(upgrade: Record, progress: trial.Progress | None, status: str) -> Record:
    """A release that did not connect is at fault only if the gateway was there."""
    late = f"within {upgrade.timeout} s"
    if progress is None:
        return upgrade.at("rolledBack", f"the new agent did not finish starting {late}")
    if status.startswith(init.CONNECTED):
        return upgrade.at(
            "rolledBack", f"the new agent did not converge {late}: {progress.problem}"
        )
    cause = f"the new agent did not connect {late}: {status or 'it names no cause'}"
    return upgrade.at("interrupted" if await _gateway_is_away(upgrade) else "rolledBack", cause)


async def _gateway_is_away(upgrade: Record) -> bool:
    with contextlib.suppress(NodemeshError, OSError):  # A file may be in a new format.
        gateway = GatewayClient(URL(upgrade.gateway))
        tls = Credentials(STATE_FOLDER, gateway).required.anonymous_tls
        return not await gateway.answers_within(tls, _GATEWAY_SECONDS)
    return False


async def _output(since: float) -> str:
    options = ("--identifier=nodemesh", f"--since=@{since:.6f}", f"--lines={_OUTPUT_LINES}")
    with contextlib.suppress(HostError):
        await programs.run("journalctl", "--sync")
        printed = await programs.run("journalctl", "--quiet", "--output=cat", *options)
        return one_line(printed.decode(errors="replace")[-_OUTPUT_LIMIT:], _OUTPUT_LIMIT)
    return ""


async def _take_back(ended: Record) -> Record:
    """It can be cut short and run again at any point."""
    try:
        if installation.current() == ended.new_release.resolve():
            await _stop_agent()
            _SNAPSHOT.restore_unreadable()
            installation.switch_to(ended.old_release)
        _SNAPSHOT.discard()  # On a full disk, this makes room for the record.
        return _end(ended)
    finally:
        await init.systemctl("start", "--no-block", AGENT_UNIT)


async def _stop_agent() -> None:
    """An agent that hangs is not waited for as long as systemd would."""
    try:
        async with asyncio.timeout(_STOP_SECONDS):
            await init.systemctl("stop", AGENT_UNIT)
    except TimeoutError:
        if pid := int((await init.agent_properties("MainPID"))["MainPID"]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        await init.systemctl("stop", AGENT_UNIT)


def _end(ended: Record) -> Record:
    record.write(ended)
    attempt = ended.attempt
    log.info("%s: %s", attempt.stage, attempt.message or f"{ended.new_release} is kept")
    return ended


if __name__ == "__main__":
    syscalls.supply_missing()
    logs.configure(logs.LogFormat.TEXT)
    with exit_on_error():
        asyncio.run(run())
