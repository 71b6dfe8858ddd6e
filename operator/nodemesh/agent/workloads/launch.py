"""What a host program and a container are both started from."""

import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.linux import programs
from nodemesh.agent.workloads import records
from nodemesh.agent.workloads.engines import amend
from nodemesh.agent.workloads.isolation import cgroups
from nodemesh.agent.workloads.storage.mounts import Bind
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.programs import Program
from nodemesh.protocol.services import Workload, service_user

IDENTITY_FOLDER = "/run/nodemesh"
RUNTIME_STATE = Path("/run/crun")
# Files in a workload's folder, which hold the numbers of process 1 and of conmon.
INIT_PID, CONMON_PID = "init.pid", "conmon.pid"
# When the whole host runs out of memory, the kernel kills a workload before anything else.
_OOM_SCORE = 500
_MOST_OPEN_FILES = 2**20


def identity_of(context: AgentContext, service: str) -> Path:
    """The folder that the step `certificates` keeps for the service."""
    return context.folder / "certificates" / service_user(service)


def bind_mount(source: Path, path: str, *, read_only: bool = False) -> dict[str, Any]:
    options = ["rbind", "ro"] if read_only else ["rbind"]
    return {"destination": path, "type": "bind", "source": str(source), "options": options}


@dataclass(frozen=True)
class Launch:
    name: str
    key: str
    wanted: Assignment
    program: Program
    context: AgentContext

    @property
    def workload(self) -> Workload:
        return self.wanted.mesh.private.workloads[self.key]

    @property
    def folder(self) -> Path:
        """It holds what lasts for one start."""
        return run_folder(self.name)

    def additions(self, binds: Sequence[Bind], cgroup: str | None) -> dict[str, Any]:
        """What `amend` adds to the OCI configuration."""
        environment = {
            "NODEMESH_SERVICE": self.workload.service,
            "NODEMESH_INSTANCE": self.key,
            "NODEMESH_NODE": self.wanted.node,
            "NODEMESH_ADDRESS": str(self.wanted.contained[self.key].address),
            "NODEMESH_IDENTITY": IDENTITY_FOLDER,
        }
        process: dict[str, Any] = {"oomScoreAdj": _OOM_SCORE}
        if self.program.working_folder:
            process["cwd"] = self.program.working_folder
        if self.program.image:  # Images expect many, and a host program keeps the agent's limits.
            most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MOST_OPEN_FILES)
            process["rlimits"] = [{"type": "RLIMIT_NOFILE", "soft": most, "hard": most}]
        linux: dict[str, Any] = {"resources": cgroups.resources(cgroup, self.program.limits)}
        if cgroup:
            linux["cgroupsPath"] = f"/{cgroup}/{cgroups.PROGRAM}"
        init = Bind(Path(programs.locate("catatonit")), amend.INIT, read_only=True)
        return {
            "environment": environment | self.program.environment,
            "process": process,
            "mounts": [bind_mount(b.source, b.path, read_only=b.read_only) for b in (*binds, init)],
            "linux": linux,
        }


def run_folder(name: str) -> Path:
    return records.FOLDER / name / "run"
