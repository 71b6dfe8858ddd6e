"""Whether a host can run a program, and whether it has room for it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address
from itertools import islice
from typing import NamedTuple

from nodemesh.api.program import Limits, ProgramSpec, Stop
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import Membership
from nodemesh.planning.services.scheduling import Hosts, HostView
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import steps
from nodemesh.protocol.programs import Program
from nodemesh.protocol.services import MAX_INSTANCES_PER_NODE
from nodemesh.protocol.steps import Permission

# The first release's agent refuses a whole view that has any other name.
_RELEASED_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Claim(NamedTuple):
    """What one instance or job takes up on its node."""

    node: str
    address: IPv4Address
    memory: int = 0  # In bytes.
    millicores: int = 0

    @classmethod
    def of(cls, node: str, address: IPv4Address, spec: ProgramSpec) -> "Claim":
        resources = spec.resources
        return cls(node, address, resources.requested_bytes, resources.requested_millicores)


class Capacity:
    """The room that all services and jobs together take up on the hosts."""

    def __init__(self, hosts: Hosts, claims: Iterable[Claim] = ()) -> None:
        self.hosts = hosts
        self.load, self._memory, self._millicores = Counter[str](), Counter[str](), Counter[str]()
        self._taken: set[IPv4Address] = set()
        for claim in claims:
            self.occupy(claim)

    def occupy(self, claim: Claim) -> None:
        self.load[claim.node] += 1
        self._memory[claim.node] += claim.memory
        self._millicores[claim.node] += claim.millicores
        self._taken.add(claim.address)

    def has_room(self, node: str) -> bool:
        return self.load[node] < MAX_INSTANCES_PER_NODE

    def free_addresses(self, node: str) -> Iterator[IPv4Address]:
        # The range's first address is its gateway.
        addresses = islice(self.hosts[node].member.workload_cidr.hosts(), 1, None)
        return (address for address in addresses if address not in self._taken)

    def shortage(self, node: str, spec: ProgramSpec, freed: Iterable[Claim] = ()) -> Problem | None:
        """Why the spec's requests do not fit on the node, even without the claims in `freed`."""
        report, asked, freed = self.hosts[node].report, spec.resources, list(freed)
        if report is None or report.allocatable is None:
            return None
        memory = report.allocatable.memory - self._memory[node] + sum(c.memory for c in freed)
        millicores = report.allocatable.millicores - self._millicores[node]
        millicores += sum(claim.millicores for claim in freed)
        if asked.requested_bytes > max(memory, 0):
            free, needed = max(memory, 0) // 2**20, -(-asked.requested_bytes // 2**20)
            lack = f"{free}Mi of memory left, and {needed}Mi are requested"
            return Problem("InsufficientMemory", f"{node} has {lack}", lasting=False)
        if asked.requested_millicores > max(millicores, 0):
            lack = f"{max(millicores, 0)}m of CPU left, and {asked.requested_millicores}m"
            return Problem("InsufficientCPU", f"{node} has {lack} are requested", lasting=False)
        return None


def runs_containers(member: Membership) -> bool:
    """Whether its agent knows images, volumes, limits, jobs and `Workload.stopping`."""
    return member.has_step(steps.INSTANCES, 2)


def misread_fields(spec: ProgramSpec, program: Program | None) -> list[str]:
    """The fields for which the first release's agent would start something else than is meant."""
    names = program.environment if program else ()
    used = {
        "image": spec.image,
        "workingDir": spec.working_dir,
        "capabilities": spec.capabilities,
        "volumes": spec.volumes,
        "resources.limits": spec.resources.limits != Limits(),
        "the names of its variables": not all(map(_RELEASED_VARIABLE.fullmatch, names)),
    }
    return [field for field, value in used.items() if value]


def unknown_fields(spec: ProgramSpec, program: Program | None) -> list[str]:
    """All that the spec asks for, and that the first release's agent cannot do."""
    used: dict[str, object] = {"stop": spec.stop != Stop()}
    if isinstance(spec, NodeServiceSpec):
        used |= {
            "healthCheck.command": spec.health_check.command,
            "healthCheck.startPeriod": spec.health_check.start_period,
            "healthCheck.restartAfter": spec.health_check.restart_after,
            "beforeRollout": spec.before_rollout,
            "rollOnChange": spec.roll_on_change,
        }
    return misread_fields(spec, program) + [field for field, value in used.items() if value]


def unsuitable(
    node: str, member: Membership, spec: ProgramSpec, program: Program | None
) -> Problem | None:
    """Why the host's agent cannot start this, however much room there is."""
    if not runs_containers(member) and (fields := unknown_fields(spec, program)):
        message = f"the agent on {node} is too old for {', '.join(fields)}; upgrade it"
        return Problem("AgentTooOld", message, lasting=False)
    needs = {
        Permission.SERVICES: True,
        Permission.HOST_PATHS: any(volume.host_path for volume in spec.volumes),
        Permission.CAPABILITIES: bool(spec.capabilities),
    }
    if lacking := [
        p.value for p, needed in needs.items() if needed and p not in member.permissions
    ]:
        options = " ".join(f"--allow {permission}" for permission in lacking)
        message = f"the agent on {node} must run with `{options}`"
        return Problem("NotAllowedOnHost", message, lasting=False)
    return None


def engine_unusable(host: HostView) -> bool:
    states = host.report.images.values() if host.report else ()
    return any(state.failure == "EngineUnusable" for state in states)
