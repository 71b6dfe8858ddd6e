"""A simulated agent that has images, volumes and hooks, and reports when an instance has ended."""

import asyncio

from msgspec.structs import replace

from nodemesh.protocol import codec, messages
from nodemesh.protocol.mesh import Mesh
from tests.support.model_host import IMAGE, ModelHost, digest
from tests.support.simulated import SimulatedAgent


class ModelAgent(SimulatedAgent):
    """Tests steer it through `host` and `service_errors`."""

    def __init__(self, name, gateway_url, folder, registry):
        super().__init__(name, gateway_url, folder)
        self.host, self.service_errors = ModelHost(registry), {}
        self.capabilities |= {"instances": 2, "images": 1, "volumes": 1, "jobs": 1}

    def report(self):
        return replace(super().report(), **self.host.report(), service_errors=self.service_errors)

    def _apply(self, command):
        answer = super()._apply(command)
        if self.holds != command.position:
            return answer
        self.host.follow(codec.from_document(self.document, Mesh))
        steps = (*answer.steps, replace(answer.steps[0], name="jobs"))
        return replace(answer, steps=steps, report=self.report())

    def _leave(self, command):
        self.host.mesh, self.host.running = None, {}
        return super()._leave(command)

    async def _serve(self, socket):
        reporting = asyncio.create_task(self._keep_reporting(socket))
        try:
            await super()._serve(socket)
        finally:
            reporting.cancel()

    async def _keep_reporting(self, socket):
        last = None
        while True:
            await asyncio.sleep(0.05)
            self.host.tick()
            if self.socket and (report := self.report()) != last:
                last = report
                await self._send(socket, messages.News(report))


def model_mesh(team, gateway_url, folder, names):
    registry = {IMAGE: digest(1)}
    return team.mesh_of([ModelAgent(name, gateway_url, folder / name, registry) for name in names])
