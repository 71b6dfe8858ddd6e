"""The commands that go to one connected agent, and what their answers teach."""

import contextlib
import time

from nodemesh import metrics
from nodemesh.gateway.session import DisconnectedError, ProtocolError, Session
from nodemesh.planning.core import attempts
from nodemesh.planning.core.attempts import Failure
from nodemesh.planning.core.desired import Desired
from nodemesh.protocol.messages import (
    Applied,
    Apply,
    Inspect,
    Inspected,
    Leave,
    Left,
    Pause,
    Position,
)


class Channel:
    """A command may raise DisconnectedError, which is no failed attempt."""

    def __init__(self, session: Session, timeout: float) -> None:
        self.session = session
        self.holds = session.hello.holds
        self.drift = session.hello.drift
        self.rollback = session.hello.rollback
        self.applied_at: float | None = None  # Set until discovery has confirmed the apply.
        self.attempted: Position | None = None
        self.paused: bool | None = None
        self._base: Desired | None = None
        self._timeout = timeout

    def recognise(self, desired: Desired) -> None:
        """An agent that already holds this revision can get the next one as a delta."""
        if self.holds == desired.position:
            self._base = desired

    @property
    def takes_delta(self) -> bool:
        return self._base is not None

    def rests_at(self, desired: Desired) -> bool:
        return self.holds == desired.position and self.applied_at is None

    async def apply(self, desired: Desired) -> Failure | None:
        self.attempted = desired.position
        failure = attempts.missing_capability(
            desired, self.session.key.name, self.session.hello.capabilities
        )
        failure = failure or await self._apply(desired)
        metrics.APPLIES.labels("failure" if failure else "success").inc()
        return failure

    async def _apply(self, desired: Desired) -> Failure | None:
        base, self._base, self.holds, self.applied_at = self._base, None, None, None
        node = self.session.key.name
        self.session.offered = desired.private(node).certificates

        def command(number: int) -> Apply:
            patch = desired.patch_from(base, node)
            patch = patch if base else patch | {"members": desired.encoded_members}
            return Apply(number, desired.position, patch, base.position if base else None)

        started = time.monotonic()
        try:
            answer = await self.session.ask(command, Applied, self._timeout)
        except (ProtocolError, TimeoutError) as error:
            return self._unanswered(error)
        finally:
            self.session.offered = {}
        metrics.APPLY_SECONDS.observe(time.monotonic() - started)
        failure = attempts.judge(answer, desired, node)
        if failure is None:
            self._base, self.holds, self.drift = desired, desired.position, ()
            self.applied_at = time.monotonic()
        return failure

    async def leave(self) -> Left | Failure:
        self._base, self.holds, self.drift, self.applied_at = None, None, (), None
        try:
            answer = await self.session.ask(Leave, Left, self._timeout)
        except (ProtocolError, TimeoutError) as error:
            return self._unanswered(error)
        return answer if answer.error is None else Failure(answer.error)

    async def inspect(self) -> Failure | None:
        try:
            self.drift = (await self.session.ask(Inspect, Inspected, self._timeout)).drift
        except (ProtocolError, TimeoutError) as error:
            return self._unanswered(error)
        return None

    async def send_pause(self) -> None:
        with contextlib.suppress(DisconnectedError):
            await self.session.tell(Pause(bool(self.paused)))

    def _unanswered(self, error: Exception) -> Failure:
        return Failure(str(error) or f"the agent did not answer within {self._timeout:g} s")
