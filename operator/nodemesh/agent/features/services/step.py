"""This node's service instances. A program's own health is reported, and never fails the step."""

import asyncio
import logging

from nodemesh.agent.core.subsystem import AgentContext, Handlers, Observation, Subsystem, end
from nodemesh.agent.features.services import sandbox
from nodemesh.agent.features.services.supervisor import DAEMON_PREFIX, InstanceSupervisor
from nodemesh.agent.linux import daemons, programs
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.links import Topology, read_topology
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.messages import MAX_LOG_BYTES, LogText, ReadLog
from nodemesh.protocol.services import STOP_SECONDS
from nodemesh.protocol.steps import Permission

log = logging.getLogger(__name__)

_FIRST_JUDGEMENT = 3
# Gossip and the caches of DNS and ingress need the first. systemd allows the agent 45 s to stop.
_SHORTEST_DRAIN, _LONGEST_DRAIN = 5, 40


def _started() -> set[str]:
    return {n.removeprefix(DAEMON_PREFIX) for n in daemons.names() if n.startswith(DAEMON_PREFIX)}


async def _read_log(request: ReadLog) -> LogText:
    name, limit = DAEMON_PREFIX + request.instance, min(request.limit, MAX_LOG_BYTES)
    return LogText(request.id, *daemons.read_log(name, limit, request.after))


class Instances(Subsystem):
    name = steps.INSTANCES
    needs = (steps.FORWARDING, steps.CERTIFICATES)

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._supervisors: dict[str, tuple[InstanceSupervisor, asyncio.Task[None]]] = {}
        self._stopping: dict[str, InstanceSupervisor] = {}

    def requests(self) -> Handlers:
        return {ReadLog: _read_log}

    async def check(self, wanted: Assignment) -> None:
        for program in ("nsenter", "unshare", "setpriv", "mount") if wanted.contained else ():
            programs.locate(program)
        if wanted.contained:
            sandbox.refuse_lookalikes(await read_topology())

    async def observe(self, wanted: Assignment) -> Observation:
        topology = await read_topology() if wanted.contained else Topology({}, [])
        extra = (sandbox.existing(topology) | _started()) - wanted.contained.keys()
        broken = [key for key in wanted.contained if not sandbox.intact(key, wanted, topology)]
        differences = [f"the instance {key} does not belong" for key in sorted(extra)]
        differences += [
            f"the network of the instance {key} is missing or changed" for key in broken
        ]
        return Observation(differences, {"instances": len(wanted.instances) - len(broken)})

    async def apply(self, wanted: Assignment) -> None:
        topology = await read_topology()
        extra = (sandbox.existing(topology) | _started()) - wanted.contained.keys()
        await self._dismiss(extra, topology)
        for key in wanted.contained:
            if not sandbox.intact(key, wanted, topology):
                if not sandbox.has_namespace(key):  # A program in the lost one is cut off.
                    await self._dismiss({key}, Topology({}, []))
                await sandbox.build(key, wanted, topology)

    async def attend(self, wanted: Assignment) -> None:
        for key in self._supervisors.keys() - wanted.instances.keys():
            await end(self._supervisors.pop(key)[1])
        allowed, new = Permission.SERVICES in self._context.allowed, []
        for key in wanted.instances:
            if key not in self._supervisors:
                self._stopping.pop(key, None)  # It did not end, and its revision was undone.
                supervisor = InstanceSupervisor(
                    key,
                    wanted,
                    self._context.folder,
                    self._post,
                    everyone=self._everyone,
                    allowed=allowed,
                )
                self._supervisors[key] = (
                    supervisor,
                    self._context.tasks.create_task(supervisor.run()),
                )
                new.append(asyncio.ensure_future(supervisor.judged.wait()))
            self._supervisors[key][0].wanted = wanted
        # So that an agent's restart does not make healthy instances look unready.
        for late in (await asyncio.wait(new, timeout=_FIRST_JUDGEMENT))[1] if new else ():
            late.cancel()
        self._post()

    async def drain(self) -> None:
        """The programs keep running, and systemd stops them once the agent has ended."""
        drain_times = []
        for supervisor, task in list(self._supervisors.values()):
            await end(task)
            if supervisor.state.ready:
                drain_times.append(supervisor.workload.drain_time)
            supervisor.dismiss("its host is shutting down")
        if drain_times:
            seconds = min(max(_SHORTEST_DRAIN, *drain_times), _LONGEST_DRAIN)
            log.info("the host is shutting down, so its instances drain for %g s", seconds)
            await asyncio.sleep(seconds)

    async def remove(self) -> str:
        topology = await read_topology()
        await self._dismiss(
            sandbox.existing(topology) | _started() | self._supervisors.keys(), topology
        )
        sandbox.forget_resolver()
        if remaining := sandbox.existing(await read_topology()):
            raise HostError(f"the instance {min(remaining)} is still there")
        return "no instance runs"

    async def _dismiss(self, keys: set[str], topology: Topology) -> None:
        stopping = []
        for key in keys:
            supervisor, task = self._supervisors.pop(key, (None, None))
            await end(task)
            if supervisor:
                self._stopping[key] = supervisor
                supervisor.dismiss()
            stopping.append(
                supervisor.daemon if supervisor else Daemon(DAEMON_PREFIX + key, lambda: None)
            )
        await asyncio.gather(*(daemon.remove(STOP_SECONDS) for daemon in stopping))
        self._stopping = {key: one for key, one in self._stopping.items() if key not in keys}
        self._post()
        for key in keys:
            await sandbox.demolish(key, topology)

    def _everyone(self) -> list[InstanceSupervisor]:
        return [
            *self._stopping.values(),
            *(supervisor for supervisor, _ in self._supervisors.values()),
        ]

    def _post(self) -> None:
        judged = (supervisor for supervisor in self._everyone() if supervisor.judged.is_set())
        self._context.reporter.post(
            instances={supervisor.key: supervisor.state for supervisor in judged}
        )
