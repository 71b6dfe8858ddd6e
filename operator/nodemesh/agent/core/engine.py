"""Caddy or BIRD: a daemon with one configuration, which is made of many objects' parts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.linux import daemons, programs, versions
from nodemesh.agent.linux.programs import RefusedError

T = TypeVar("T")

ANSWER_SECONDS = 4
# Release 0.1 recorded "1" in place of these digests, of its ingress, its mTLS proxy and its BIRD.
_RELEASED_DIGESTS = ("b9ca220ea237449c", "dbb0ed994e0048f9", "c51c391096b3de88")


class Engine(daemons.Daemon):
    """`account` is its user, followed by the capabilities that it keeps."""

    def __init__(
        self,
        name: str,
        context: AgentContext,
        account: Sequence[str],
        command: Sequence[str],
        environment: Mapping[str, str],
    ) -> None:
        super().__init__(name, context.repair_requested.set)
        self._engines, self._account, self._environment = context.engines, account, environment
        self._program, *self._flags = command
        # It covers no program's path, so a move to another bundle restarts nothing.
        self._digest = daemons.digest_of(account, command, environment)

    def problem(self) -> str | None:
        """Why it must be started, if it must."""
        if self.runs(self._digest) or (self.runs("1") and self._digest in _RELEASED_DIGESTS):
            return None
        return "was started with other flags" if self.running else "is not running"

    async def restart(self, stdin: bytes = b"") -> None:
        command = [*await self._launcher(), *self._flags]
        await self.stop(grace=2)
        await self.start(command, self._digest, stdin, self._environment)

    async def check(self, *flags: str, config: bytes = b"") -> None:
        """Have another process of the same program and user read a configuration."""
        launcher = await self._launcher()
        await programs.run(*launcher, *flags, stdin=config, environment=self._environment)

    async def _launcher(self) -> list[str]:
        await self._engines.provide(self._program)
        return [*daemons.unprivileged(*self._account), await versions.locate(self._program)]


async def find_refused(
    parts: Sequence[T], check: Callable[[list[T]], Awaitable[None]]
) -> dict[T, str]:
    """Return the parts without which `check` passes, each with its error, by bisection.

    Of two parts that conflict, the later is refused. It raises if no part is to blame, as when
    `check` times out.
    """
    await check([])
    accepted: list[T] = []
    refused: dict[T, str] = {}
    groups = [list(parts)]
    while groups:
        group = groups.pop()
        try:
            await check(accepted + group)
            accepted += group
        except RefusedError as error:
            if half := len(group) // 2:
                groups += [group[half:], group[:half]]
            else:
                refused |= dict.fromkeys(group, str(error))
    return refused
