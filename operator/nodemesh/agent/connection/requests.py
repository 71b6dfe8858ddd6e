"""Commands that are no revision. They run beside an apply, and never wait for one."""

import time
from collections.abc import Sequence
from pathlib import Path

from nodemesh.agent.core.subsystem import Subsystem
from nodemesh.agent.doctor import checkup
from nodemesh.agent.features.deployments.step import Deployments
from nodemesh.agent.features.quorum.step import Quorum
from nodemesh.agent.features.services.supervisor import DAEMON_PREFIX
from nodemesh.agent.linux.daemons import read_log
from nodemesh.errors import NodemeshError, one_line
from nodemesh.protocol import messages
from nodemesh.protocol.diagnosis import Finding
from nodemesh.protocol.messages import Answer, Errand


class Errands:
    def __init__(self, subsystems: Sequence[Subsystem], folder: Path) -> None:
        self._quorum = next(s for s in subsystems if isinstance(s, Quorum))
        self._deployments = next(s for s in subsystems if isinstance(s, Deployments))
        self._folder = folder

    async def run(self, errand: Errand) -> Answer:
        try:
            return await self._run(errand) or messages.Done(errand.id)
        except (NodemeshError, OSError) as error:
            return messages.Failed(errand.id, one_line(str(error)))

    async def _run(self, errand: Errand) -> Answer | None:
        match errand:
            case messages.Ping():
                return messages.Pong(errand.id, time.time())
            case messages.Survey():
                links = await checkup.survey(checkup.held(self._folder), errand.only)
                return messages.Surveyed(errand.id, links)
            case messages.Examine():
                return messages.Examined(errand.id, await self._examine(errand))
            case messages.ReadLog():
                limit = min(errand.limit, messages.MAX_LOG_BYTES)
                return messages.LogText(
                    errand.id, *read_log(DAEMON_PREFIX + errand.instance, limit, errand.after)
                )
            case messages.ReadSnapshot():
                return messages.SnapshotChunk(
                    errand.id, await self._quorum.read_snapshot(errand.chunk)
                )
            case messages.WriteSnapshot():
                self._quorum.write_snapshot(errand.chunk)
            case messages.ChangeMembers():
                await self._quorum.change(errand.change, errand.expected)
            case messages.UpgradeEtcd():
                await self._quorum.upgrade()
            case messages.Deploy():
                await self._deployments.take(errand.order)
        return None

    async def _examine(self, errand: messages.Examine) -> tuple[Finding, ...]:
        wanted, dial = checkup.held(self._folder), errand.dial
        examination = checkup.Checkup(wanted, [errand.peer] if errand.peer else (), errand.offline)
        await examination.firewalls(dial)
        if errand.peer is None or errand.peer in wanted.peers:
            await examination.paths()
        if dial is None:
            await examination.names()
        elif errand.peer == wanted.node or not (
            dial.address == wanted.me.address or dial.address in wanted.me.workload_cidr
        ):
            await examination.dial(dial)
        return tuple(examination.findings)
