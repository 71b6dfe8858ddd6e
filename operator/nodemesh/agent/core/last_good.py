"""The last good state on disk, from which the agent boots and repairs with no operator."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from nodemesh.agent.linux import versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.files import write_atomically
from nodemesh.mergepatch import Document
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value
from nodemesh.protocol.mesh import Assignment, Mesh
from nodemesh.protocol.messages import Position
from nodemesh.protocol.services import Service

FORMAT_VERSION = 1
FILE = "state.json"


class Revision(Value, dict=True):
    namespace: str
    node: str
    position: Position
    document: Document  # As it was sent, so that a later release finds the fields it knows.
    steps: tuple[str, ...] = ()

    @cached_property
    def assignment(self) -> Assignment:
        mesh = codec.from_document(self.document, Mesh).as_tried()
        if self.node not in mesh.members:
            raise codec.MalformedError(f"{self.node} is no member")
        for key, workload in mesh.private.workloads.items():
            if key not in mesh.services.get(workload.service, Service()).instances:
                raise codec.MalformedError(f"the instance {key} is not listed")
        return Assignment(self.node, mesh)

    def with_steps(self, steps: tuple[str, ...]) -> "Revision":
        other = replace(self, steps=steps)
        other.__dict__["assignment"] = self.assignment  # Subsystems know it by its identity.
        return other


class State(Value):
    """Each step stays at the last revision that it verified and that proved harmless.

    That is one revision for all steps, unless the newest failed part way.
    """

    version: int
    good: tuple[Revision, ...] = ()  # Oldest first.
    complete: bool = False  # Every step of the newest one succeeded.
    trial: Position | None = None  # Being applied, and not yet proved.

    @property
    def newest(self) -> Revision | None:
        return self.good[-1] if self.good else None

    @property
    def holds(self) -> Revision | None:
        return self.newest if self.complete else None

    def assignment(self, step: str) -> Assignment | None:
        """A complete revision also holds for the steps that a later release adds."""
        found = (held for held in self.good if self.complete or step in held.steps)
        return next((held.assignment for held in found), None)

    def advanced(self, revision: Revision, *, complete: bool) -> "State":
        """Move the steps that `revision` lists to it."""
        older = [
            held.with_steps(steps)
            for held in self.good
            if (steps := tuple(step for step in held.steps if step not in revision.steps))
        ]
        good = (revision,) if complete else (*older, revision)
        return State(FORMAT_VERSION, good, complete)


EMPTY = State(FORMAT_VERSION)


def load(path: Path) -> State:
    """Raise MalformedError for a damaged file."""
    state = versioned_files.read(path, State, FORMAT_VERSION) or EMPTY
    for held in state.good:
        held.assignment  # noqa: B018
    return state


def save(path: Path, state: State) -> None:
    try:
        if state == EMPTY:
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, codec.encode(state))
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}") from None
