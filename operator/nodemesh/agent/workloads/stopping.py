"""Stops the processes of one PID namespace, each with the signal and the grace period.

The kernel kills them all when process 1 ends, and our process 1 ends with the program that it
started. So it is suspended meanwhile, and a wrapper that dies of the signal costs its children
nothing. They become children of process 1, and get the signal in turn. The children of a program
that handles the signal get none, since it may stop them in an order of its own.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from nodemesh.agent.workloads.records import Pid

# A shell puts off a signal that it handles until the command that it waits for has ended.
_SHELLS = {"ash", "bash", "dash", "ksh", "mksh", "sh", "zsh"}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


def children(pid: int) -> list[Pid]:
    """Those that are alive."""
    found: list[Pid] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                found += (Pid.of(int(n)) for n in (thread / "children").read_text().split())
    return [child for child in found if child.birth]


def kill_tree(pid: int) -> None:
    """Kill the descendants of a process, and not the process itself."""
    waiting = children(pid)
    while waiting:
        process = waiting.pop()
        process.send(signal.SIGSTOP)
        waiting += children(process.number)
        process.send(signal.SIGKILL)


def _is_shell(process: Pid) -> bool:
    try:
        words = Path(f"/proc/{process.number}/cmdline").read_text(errors="replace")
    except OSError:
        return False
    return words.partition("\0")[0].rpartition("/")[2] in _SHELLS


def _through_shells(processes: list[Pid]) -> Iterator[Pid]:
    while processes:
        yield (process := processes.pop())
        if _is_shell(process):
            processes += children(process.number)


async def _signal_children(init: Pid, number: int, deadline: float) -> None:
    signalled: set[Pid] = set()
    pause, quiet = _FIRST_PAUSE, False
    while init.alive and time.monotonic() < deadline:
        alive = children(init.number)
        # A child that is being handed to process 1 may be missed once.
        if not alive and quiet:
            return
        quiet = not alive
        for process in list(_through_shells([one for one in alive if one not in signalled])):
            if process not in signalled:
                signalled.add(process)
                process.send(number)
                process.send(signal.SIGCONT)
        await asyncio.sleep(_FIRST_PAUSE if quiet else pause)
        pause = min(_LONGEST_PAUSE, pause * 1.5)


async def stop(init: Pid, number: int, deadline: float, *, own_init: bool) -> None:
    """Return once the end of `init` is certain. An image's `own_init` stops the rest itself."""
    if time.monotonic() < deadline:
        if own_init:
            init.send(number)
        else:
            init.send(signal.SIGSTOP)
            await _signal_children(init, number, deadline)
            init.send(signal.SIGCONT)
            init.send(number)  # It may not have started the program yet, and then passes this on.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(init.ended(), deadline - time.monotonic())
    init.send(signal.SIGKILL)
