"""This node's service instances. One that fails is reported, and never fails the step."""

import asyncio
import logging
import time
from collections.abc import Set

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
from nodemesh.protocol.programs import STOP_SECONDS
from nodemesh.waiting import wait_for_event

log = logging.getLogger(__name__)

_FIRST_HEALTH_SECONDS = 3
_RETRY_SECONDS = 10
# Gossip and the caches of DNS and ingress need the first. systemd allows the agent 45 s to stop.
_SHORTEST_DRAIN, _LONGEST_DRAIN = 5, 40


def _present(topology: Topology) -> set[str]:
    """The instances that have a network or a daemon on this host."""
    started = (name for name in daemons.names() if name.startswith(DAEMON_PREFIX))
    return sandbox.existing(topology) | {name.removeprefix(DAEMON_PREFIX) for name in started}


async def _read_log(request: ReadLog) -> LogText:
    name, limit = DAEMON_PREFIX + request.instance, min(request.limit, MAX_LOG_BYTES)
    return LogText(request.id, *daemons.read_log(name, limit, request.after))


class Instances(Subsystem):
    name = steps.INSTANCES
    needs = (steps.FORWARDING, steps.CERTIFICATES)

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._supervisors: dict[str, InstanceSupervisor] = {}
        # These are reported until they have stopped, which a successor elsewhere waits for.
        self._stopping: dict[str, InstanceSupervisor] = {}
        self._network_errors: dict[str, str] = {}
        self._retry_at = 0.0

    def requests(self) -> Handlers:
        return {ReadLog: _read_log}

    async def check(self, wanted: Assignment) -> None:
        for program in ("nsenter", "unshare", "setpriv", "mount") if wanted.contained else ():
            programs.locate(program)
        if wanted.contained:
            sandbox.refuse_lookalikes(await read_topology())

    async def observe(self, wanted: Assignment) -> Observation:
        topology = await read_topology() if wanted.contained else Topology({}, [])
        extra = _present(topology) - wanted.contained.keys()
        built = (key for key in wanted.contained if key not in self._network_errors)
        broken = [key for key in built if not sandbox.intact(key, wanted, topology)]
        differences = [f"the instance {key} does not belong" for key in sorted(extra)]
        differences += [
            f"the network of the instance {key} is missing or changed" for key in broken
        ]
        retry = bool(self._network_errors) and time.monotonic() > self._retry_at
        return Observation(differences, {"instances": len(wanted.instances) - len(broken)}, retry)

    async def apply(self, wanted: Assignment) -> None:
        topology = await read_topology()
        await self._remove_others(wanted.contained.keys(), topology)
        errors = {}
        for key in wanted.contained:
            if key in self._network_errors or not sandbox.intact(key, wanted, topology):
                try:
                    if not sandbox.has_namespace(key):  # A program in a lost one is cut off.
                        await self._stop(key)
                    await sandbox.build(key, wanted, topology)
                except (HostError, OSError) as error:
                    errors[key] = f"its network cannot be made: {error}"
        self._network_errors, self._retry_at = errors, time.monotonic() + _RETRY_SECONDS

    async def attend(self, wanted: Assignment) -> None:
        for key in self._supervisors.keys() - wanted.instances.keys():
            await end(self._supervisors.pop(key).task)
        new = []
        for key in wanted.instances:
            if key not in self._supervisors:
                self._stopping.pop(key, None)  # It did not end, and its revision was undone.
                supervisor = InstanceSupervisor(key, wanted, self._context, self._post, self._all)
                self._supervisors[key] = supervisor
                new.append(wait_for_event(supervisor.health_known, _FIRST_HEALTH_SECONDS))
            self._supervisors[key].wanted = wanted
            self._supervisors[key].network_error = self._network_errors.get(key)
        # Without this wait, an agent's restart would make healthy instances look unready.
        await asyncio.gather(*new)
        self._post()

    async def drain(self) -> None:
        """The programs keep running, and systemd stops them once the agent has ended."""
        drain_times = []
        for supervisor in list(self._supervisors.values()):
            await end(supervisor.task)
            if supervisor.state.ready:
                drain_times.append(supervisor.workload.drain_time)
            supervisor.set_health("its host is shutting down")
        if drain_times:
            seconds = min(max(_SHORTEST_DRAIN, *drain_times), _LONGEST_DRAIN)
            log.info("the host is shutting down, so its instances drain for %g s", seconds)
            await asyncio.sleep(seconds)

    async def remove(self) -> str:
        await asyncio.gather(*map(self._stop, list(self._supervisors)))
        await self._remove_others(set(), await read_topology())
        sandbox.remove_resolver()
        if remaining := sandbox.existing(await read_topology()):
            raise HostError(f"the instance {min(remaining)} is still there")
        return "no instance runs"

    async def _stop(self, key: str) -> None:
        if supervisor := self._supervisors.pop(key, None):
            self._stopping[key] = supervisor
            await end(supervisor.task)
            supervisor.set_health("it is stopping")
        daemon = supervisor.daemon if supervisor else Daemon(DAEMON_PREFIX + key, lambda: None)
        await daemon.remove(STOP_SECONDS)
        self._stopping.pop(key, None)
        self._post()

    async def _remove_others(self, kept: Set[str], topology: Topology) -> None:
        keys = _present(topology) - kept
        await asyncio.gather(*map(self._stop, keys))
        for key in keys:
            await sandbox.delete(key, topology)

    def _all(self) -> list[InstanceSupervisor]:
        return [*self._stopping.values(), *self._supervisors.values()]

    def _post(self) -> None:
        states = {one.key: one.state for one in self._all() if one.health_known.is_set()}
        self._context.reporter.post(instances=states)
