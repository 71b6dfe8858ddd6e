"""A simulated agent that takes orders to upgrade. The test decides how each attempt ends."""

from msgspec.structs import replace

from nodemesh.protocol import messages
from nodemesh.protocol.upgrades import Attempt, UpgradeState
from nodemesh.release.bundle import NATIVE
from tests.support.simulated import SimulatedAgent
from tests.support.waiting import eventually

OLD_VERSION, OLD_BUNDLE = "0.1.9", "0" * 12


class UpgradingAgent(SimulatedAgent):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.capabilities |= {"upgrade": 1, "upgrades": 1}
        self.version, self.upgrade = OLD_VERSION, UpgradeState(NATIVE, OLD_BUNDLE)
        self.refuses = None  # Its answer to an order.

    @property
    def orders(self):
        return [command.order for command in self.commands(messages.UpgradeAgent)]

    @property
    def upgrading(self):
        return bool(self.upgrade and self.upgrade.attempt and self.upgrade.attempt.running)

    def succeed(self):
        attempt = self._attempt(stage="done")
        self.version = attempt.version
        self.upgrade = replace(self.upgrade, bundle=attempt.bundle, attempt=attempt)
        self.restart()

    def take_back(self, message, output=""):
        attempt = self._attempt(stage="rolledBack", message=message, output=output)
        self.upgrade = replace(self.upgrade, attempt=attempt)
        self.restart()

    def _attempt(self, **outcome):
        eventually(lambda: self.upgrading)
        return replace(self.upgrade.attempt, **outcome)

    def report(self):
        return replace(super().report(), upgrade=self.upgrade)

    def _hello(self):
        return replace(super()._hello(), version=self.version)

    async def _obey(self, socket, command):
        if not isinstance(command, messages.UpgradeAgent):
            return await super()._obey(socket, command)
        if self.refuses:
            return await self._send(socket, messages.Failed(command.id, self.refuses))
        order = command.order
        attempt = Attempt(order.id, order.version, order.bundle.short_hash, "fetching")
        self.upgrade = replace(self.upgrade, attempt=attempt)
        await self._send(socket, messages.Done(command.id))
        return await self._send(socket, messages.News(self.report()))
