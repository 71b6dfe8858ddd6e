"""How a new agent tells the guard, which is of the release before it, how far it has come."""

import asyncio
import contextlib
from collections.abc import Callable

from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

FORMAT_VERSION = 1
POLL_SECONDS = 0.25
# Long enough for the operator to send the view that is due to a new release.
STEADY_SECONDS = 5
_FILE = daemons.RUN_FOLDER / "trial.json"


class Progress(Value):
    version: int
    problem: str  # What keeps it from passing. It is empty once it has passed.


def read() -> Progress | None:
    with contextlib.suppress(codec.MalformedError, HostError):
        return versioned_files.read(_FILE, Progress, FORMAT_VERSION)
    return None


def forget() -> None:
    _FILE.unlink(missing_ok=True)


async def undergo(find_problem: Callable[[], str | None], is_applying: Callable[[], bool]) -> None:
    """Return once the agent has had no problem for a while, and has said so.

    An apply only pauses the count, since a busy cluster may send one every few seconds.
    """
    steady_for, last_problem = 0.0, "it had only just converged"
    while steady_for < STEADY_SECONDS:
        if problem := find_problem():
            steady_for, last_problem = 0.0, problem
        elif is_applying():
            last_problem = "it has not applied its revision"
        else:
            steady_for += POLL_SECONDS
        _tell(last_problem)
        await asyncio.sleep(POLL_SECONDS)
    _tell("")


def _tell(problem: str) -> None:
    if (progress := Progress(FORMAT_VERSION, problem)) != read():
        _FILE.parent.mkdir(mode=0o711, exist_ok=True)
        versioned_files.write(_FILE, progress)
