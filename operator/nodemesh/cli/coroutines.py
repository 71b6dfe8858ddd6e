"""Lets a command be a coroutine function, which Typer cannot call by itself."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any


def run_async(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(command)  # Typer reads the options from the wrapped function's signature.
    def run(**options: Any) -> None:
        asyncio.run(command(**options))

    return run
