"""A program that runs the step `images` alone on a lab host, with shorter waits than an agent's.

It follows the view in FOLDER/view.json, and appends each report to FOLDER/reports.
"""

import asyncio
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features.images import catalog, pull, step
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import Private
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.steps import Permission

catalog.UNUSED_SECONDS, pull.PROGRESS_SECONDS, pull.STALL_SECONDS = 1, 0.5, 6
step.FIRST_RETRY_SECONDS, step.LONGEST_RETRY_SECONDS = 1, 2


async def record(reporter, path):
    while True:
        report = reporter.report
        with path.open("ab") as file:
            file.write(codec.encode(report.images) + b"\n")
        await reporter.until(lambda now, last=report.images: now.images != last)


async def main(folder):
    async with asyncio.TaskGroup() as tasks:
        context = AgentContext(folder, frozenset([Permission.SERVICES]), tasks, None)
        images = step.Images(context)
        tasks.create_task(record(context.reporter, folder / "reports"))
        while (folder / "view.json").exists():
            private = codec.decode((folder / "view.json").read_bytes(), Private)
            services = {workload.service for workload in private.workloads.values()}
            context.reporter.post(instances=dict.fromkeys(private.workloads, InstanceState(True)))
            mesh = SimpleNamespace(private=private, services=services)
            await images.attend(SimpleNamespace(mesh=mesh))
            await asyncio.sleep(0.1)
        print(await images.remove(), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    asyncio.run(main(Path(sys.argv[1])))
