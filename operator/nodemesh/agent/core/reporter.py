"""Where subsystems post what they observe, for the gateway to hear."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from nodemesh.protocol.report import Report


class Reporter:
    def __init__(self) -> None:
        self.report = Report()
        self._changed = asyncio.Event()

    def post(self, **parts: Any) -> None:
        if (report := replace(self.report, **parts)) != self.report:
            self.report = report
            self._changed.set()
            self._changed = asyncio.Event()

    async def until(self, holds: Callable[[Report], bool]) -> None:
        while not holds(self.report):
            await self._changed.wait()
