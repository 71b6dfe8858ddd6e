"""Stops a command with all that it started. apt, sudo and timeout leave their process group."""

import asyncio
import contextlib
import os
import signal
import time

from nodemesh import procfs

_GRACE = 5
_POLL = 0.1


def _members(leader: int, known: dict[int, str]) -> dict[int, str]:
    """The identities of the leader's session, of the known processes, and of their descendants."""
    found, parents = set(), {}
    for pid in set(procfs.pids()) - {os.getpid()}:  # The command may have started this agent.
        with contextlib.suppress(OSError):  # It has ended.
            _, parent, _, session, *_ = procfs.stat(pid)
            parents[pid] = int(parent)
            if int(session) == leader or (pid in known and procfs.identity(pid) == known[pid]):
                found.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= children
    return {pid: identity for pid in found if (identity := procfs.identity(pid))}


def _signal(members: dict[int, str], number: signal.Signals) -> None:
    for pid in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


async def stop(leader: int) -> None:
    """Return once none is left. A daemon that has detached itself is no part of the command."""
    members, deadline = _members(leader, {}), time.monotonic() + _GRACE
    _signal(members, signal.SIGTERM)
    while members := _members(leader, members):
        if time.monotonic() > deadline:
            _signal(members, signal.SIGKILL)
        await asyncio.sleep(_POLL)
