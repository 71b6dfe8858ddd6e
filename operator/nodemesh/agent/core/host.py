"""The agent's core: apply a revision, prove it or roll it back, repair drift, leave.

Callers hold `lock`, so one thing happens to the host at a time.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from nodemesh import mergepatch
from nodemesh.agent.core import last_good
from nodemesh.agent.core.last_good import Revision, State
from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import NodemeshError, one_line, some
from nodemesh.protocol.codec import MalformedError
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.messages import MAX_FINDINGS, Applied, Apply, Drift, Position, Rollback, Step
from nodemesh.protocol.steps import WIREGUARD

log = logging.getLogger(__name__)

PROOF_SECONDS = 20
OUTAGE_SECONDS = 6


class RolledBackError(Exception):
    """The revision could not be proved harmless, and the host has its last good state again."""


def _findings(lines: Iterable[str]) -> tuple[str, ...]:
    return tuple(one_line(line, 500) for line in lines)[:MAX_FINDINGS]


async def _converge(subsystem: Subsystem, wanted: Assignment) -> tuple[list[str], Observation]:
    """Return what had to be changed, and what was observed afterwards."""
    before = after = await subsystem.observe(wanted)
    if before.differences or before.upkeep:
        await subsystem.apply(wanted)
        after = await subsystem.observe(wanted)
    if after.differences:
        raise HostError(f"after the change, {some(after.differences, 3)}")
    await subsystem.attend(wanted)
    return before.differences, after


class Host:
    def __init__(
        self,
        folder: Path,
        subsystems: Sequence[Subsystem],
        reaches_gateway: Callable[[float], Awaitable[bool]],
    ) -> None:
        self.lock = asyncio.Lock()
        self.rollback: Rollback | None = None  # Until the gateway has heard of it.
        self.dormant = False  # It may be a copy, whose tunnel would take the original's traffic.
        self.subsystems = subsystems
        self._reaches_gateway = reaches_gateway
        self._path = folder / last_good.FILE
        self._state_was_lost = False  # What runs here is older than all that the state remembers.
        # The steps that have yet to be set up after a boot. What they lack is no drift.
        self._booting: set[str] = set()
        try:
            self.state = last_good.load(self._path)
        except MalformedError as error:
            log.error(
                "%s is damaged (%s); the running mesh is left as it is until the operator "
                "sends its state again",
                *(self._path, error),
            )
            self.state, self._state_was_lost = last_good.EMPTY, True

    async def boot(self, *, rebooted: bool = False) -> Drift:
        """Pick up from the stored state, after a start of the agent or of the whole host."""
        self._booting = {subsystem.name for subsystem in self.subsystems if rebooted}
        if trial := self.state.trial:
            await self._roll_back(trial, "the agent was stopped before it had proved the revision")
        for subsystem, wanted in self._held():
            with contextlib.suppress(HostError, OSError):  # The repair tries again, and reports it.
                await subsystem.prepare(wanted)
        drift = await self.repair()
        for subsystem in self.subsystems:
            subsystem.resume()
        return drift

    async def apply(self, namespace: str, node: str, command: Apply) -> Applied:
        def answer(*steps: Step, error: str | None = None) -> Applied:
            return Applied(command.id, command.position, steps, error)

        try:
            revision = self._revision(namespace, node, command)
            wanted = revision.assignment
        except NodemeshError as error:
            return answer(error=one_line(f"the agent refused the revision: {error}"))
        holds = self.state.holds
        if holds and holds.position == command.position:
            return answer(*await self._run_steps(wanted))  # A repair needs no proof.

        for subsystem in self.subsystems:
            try:
                await subsystem.check(wanted)
            except (HostError, OSError) as error:
                return answer(Step(subsystem.name, one_line(str(error))))
        try:
            return answer(*await self._try(revision))
        except HostError as error:
            return answer(error=one_line(str(error)))

    async def inspect(self) -> tuple[str, ...]:
        """Say what differs, and change nothing but what is merely due, such as a certificate."""
        lines = []
        for subsystem, wanted in self._held():
            try:
                seen = await subsystem.observe(wanted)
                differences = seen.differences
                if seen.upkeep and not differences:
                    await subsystem.apply(wanted)
            except (HostError, OSError) as error:
                differences = [str(error)]
            lines += [f"{subsystem.name}: {line}" for line in differences]
        return _findings(lines)

    async def repair(self) -> Drift:
        repaired: list[str] = []
        remaining: list[str] = []
        for subsystem, wanted in self._held():
            try:
                changed, _ = await _converge(subsystem, wanted)
            except (HostError, OSError) as error:
                remaining.append(f"{subsystem.name}: {error}")
                if subsystem.foundation:
                    break
            else:
                if subsystem.name not in self._booting:
                    repaired += [f"{subsystem.name}: {line}" for line in changed]
                self._booting.discard(subsystem.name)
        return Drift(_findings(repaired), _findings(remaining))

    async def leave(self) -> tuple[str, ...]:
        # Forget first, so that neither repair nor a reboot brings back what is being removed.
        self._commit(last_good.EMPTY)
        verified = [await subsystem.remove() for subsystem in reversed(self.subsystems)]
        for subsystem in self.subsystems:
            subsystem.forget()
        return _findings([*verified, "the key and the stored state are deleted"])

    async def drain(self) -> None:
        await asyncio.gather(*(subsystem.drain() for subsystem in self.subsystems))

    async def stand_down(self) -> None:
        self.dormant = True
        await next(s for s in self.subsystems if s.name == WIREGUARD).remove()

    def _held(self) -> list[tuple[Subsystem, Assignment]]:
        pairs = (
            (subsystem, self.state.assignment(subsystem.name)) for subsystem in self.subsystems
        )
        return [(subsystem, wanted) for subsystem, wanted in pairs if wanted and not self.dormant]

    def _revision(self, namespace: str, node: str, command: Apply) -> Revision:
        newest, holds, position = self.state.newest, self.state.holds, command.position
        same_mesh = newest and newest.position.mesh_id == position.mesh_id
        if newest and same_mesh and position.revision < newest.position.revision:
            raise HostError(f"it is older than revision {newest.position.revision}")
        if command.base and not (holds and holds.position == command.base):
            raise HostError(f"it builds on revision {command.base.revision}, which is not here")
        base = holds.document if holds and command.base else {}
        return Revision(namespace, node, position, mergepatch.apply(base, command.patch))

    async def _run_steps(self, wanted: Assignment) -> list[Step]:
        steps: list[Step] = []
        for subsystem in self.subsystems:
            try:
                _, seen = await _converge(subsystem, wanted)
            except (HostError, OSError) as error:
                return [*steps, Step(subsystem.name, one_line(str(error)))]
            self._booting.discard(subsystem.name)
            steps.append(Step(subsystem.name, facts=seen.facts))
        return steps

    async def _try(self, revision: Revision) -> list[Step]:
        position = revision.position
        self._commit(replace(self.state, trial=position))
        steps = await self._run_steps(revision.assignment)
        verified = tuple(step.name for step in steps if step.error is None)
        complete = len(verified) == len(self.subsystems)
        if not complete:
            failed = self.subsystems[len(verified)]
            if self.state.assignment(failed.name) or not self._state_was_lost:
                await self._restore([failed])
        if not await self._reaches_gateway(PROOF_SECONDS):
            await self._roll_back(position, "the revision cut the host off from the gateway")
            raise RolledBackError
        try:
            self._commit(self.state.advanced(revision.with_steps(verified), complete=complete))
        except HostError:
            await self._restore(self.subsystems)
            raise
        for subsystem in self.subsystems if complete else ():
            subsystem.settle(revision.assignment)
        log.info("revision %d: %s", position.revision, steps[-1].error or "applied")
        return steps

    async def _roll_back(self, trial: Position, cause: str) -> None:
        await self._restore(self.subsystems)
        self.state = replace(self.state, trial=None)
        try:
            self._commit(self.state)
        except HostError as error:
            log.error("%s", error)
        if await self._reaches_gateway(OUTAGE_SECONDS):
            self.rollback = Rollback(
                trial, f"{cause}, so the host went back to its last good state"
            )
            log.error("revision %d: %s", trial.revision, self.rollback.reason)
        else:
            log.warning("revision %d was undone because the gateway is away", trial.revision)

    async def _restore(self, subsystems: Sequence[Subsystem]) -> None:
        """Put these back as they last were, each whatever becomes of the others."""
        new = [s for s in reversed(subsystems) if self.state.assignment(s.name) is None]
        for subsystem in [*new, *(s for s in subsystems if s not in new)]:
            try:
                if wanted := self.state.assignment(subsystem.name):
                    await _converge(subsystem, wanted)
                elif not subsystem.holds_user_data:
                    await subsystem.remove()
            except (HostError, OSError) as error:
                log.error("cannot restore the %s: %s", subsystem.name, error)

    def _commit(self, state: State) -> None:
        last_good.save(self._path, state)
        self.state = state
