"""Collects what the subsystems observe, for the report to the gateway."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line, some
from nodemesh.protocol.report import MAX_SERVICE_ERRORS, Report


class Reporter:
    def __init__(self) -> None:
        self.report = Report()
        self._changed = asyncio.Event()

    def post(self, **parts: Any) -> None:
        if (report := replace(self.report, **parts)) != self.report:
            self.report = report
            self._changed.set()
            self._changed = asyncio.Event()

    def post_service_errors(self, step: str, errors: Mapping[str, str]) -> None:
        """The step fails if they are too many to report, so that none is taken for healthy."""
        names = sorted(errors)
        listed = {name: one_line(errors[name], 300) for name in names[:MAX_SERVICE_ERRORS]}
        by_step = self.report.service_errors | {step: listed}
        self.post(service_errors={name: found for name, found in by_step.items() if found})
        if unlisted := names[MAX_SERVICE_ERRORS:]:
            raise HostError(f"it also leaves out {some(unlisted)}: {errors[unlisted[0]]}")

    async def until(self, holds: Callable[[Report], bool]) -> None:
        while not holds(self.report):
            await self._changed.wait()
