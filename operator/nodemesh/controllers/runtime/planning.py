"""What the stages of making a plan share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Not asyncio's default threads, on which the names of the API server are looked up.
_THREADS = ThreadPoolExecutor(4, "planning")


class OvertakenError(Exception):
    """A record changed while it was being planned from, and so another round is due."""


async def compute(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Run a pure function off the event loop, which renews the Lease and serves the agents."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)
