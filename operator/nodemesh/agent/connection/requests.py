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
from nodemesh.protocol.messages import AgentRequest, Answer


class RequestHandler:
    def __init__(self, subsystems: Sequence[Subsystem], folder: Path) -> None:
        self._quorum = next(s for s in subsystems if isinstance(s, Quorum))
        self._deployments = next(s for s in subsystems if isinstance(s, Deployments))
        self._folder = folder

    async def run(self, request: AgentRequest) -> Answer:
        try:
            return await self._run(request) or messages.Done(request.id)
        except (NodemeshError, OSError) as error:
            return messages.Failed(request.id, one_line(str(error)))

    async def _run(self, request: AgentRequest) -> Answer | None:
        match request:
            case messages.Ping():
                return messages.Pong(request.id, time.time())
            case messages.Survey():
                links = await checkup.survey(checkup.held(self._folder), request.only)
                return messages.Surveyed(request.id, links)
            case messages.Examine():
                return messages.Examined(request.id, await self._examine(request))
            case messages.ReadLog():
                limit = min(request.limit, messages.MAX_LOG_BYTES)
                return messages.LogText(
                    request.id, *read_log(DAEMON_PREFIX + request.instance, limit, request.after)
                )
            case messages.ReadSnapshot():
                return messages.SnapshotChunk(
                    request.id, await self._quorum.read_snapshot(request.chunk)
                )
            case messages.WriteSnapshot():
                self._quorum.write_snapshot(request.chunk)
            case messages.ChangeMembers():
                await self._quorum.change(request.change, request.expected)
            case messages.UpgradeEtcd(flags_only=True):
                await self._quorum.take_up_flags()
            case messages.UpgradeEtcd():
                await self._quorum.upgrade()
            case messages.Deploy():
                await self._deployments.take(request.order)
        return None

    async def _examine(self, request: messages.Examine) -> tuple[Finding, ...]:
        wanted, dial = checkup.held(self._folder), request.dial
        examination = checkup.Checkup(
            wanted, [request.peer] if request.peer else (), request.offline
        )
        await examination.firewalls(dial)
        if request.peer is None or request.peer in wanted.peers:
            await examination.paths()
        if dial is None:
            await examination.names()
            await examination.etcd(self._folder)
        elif request.peer == wanted.node or not (
            dial.address == wanted.me.address or dial.address in wanted.me.workload_cidr
        ):
            await examination.dial(dial)
        return tuple(examination.findings)
