"""Asks agents to try a connection and to say what they saw of it, if they are new enough."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.errors import NodemeshError
from nodemesh.planning.tracing.outcomes import UPGRADE, Trial, cannot_tell
from nodemesh.protocol import steps
from nodemesh.protocol.diagnosis import (
    TRACING_VERSION,
    Attempt,
    Connection,
    Explanation,
    Packet,
    ProbeQuery,
    ProbeResult,
)
from nodemesh.protocol.directory import End
from nodemesh.protocol.mesh import Member
from nodemesh.protocol.messages import Explain, Explained, Probe, Probed

_PROBE_TIMEOUT, _EXPLAIN_TIMEOUT = 8, 8
# With more, an answer could outgrow a message, and the gateway would hang up on the agent.
_MOST_EXPLAINED = 128


class UntriedError(NodemeshError):
    """A caller's host could not be asked."""

    def __init__(self, node: str, why: str, remedy: str) -> None:
        super().__init__(why)
        self.verdict = cannot_tell(node, "connect", why, remedy)


class AgentTooOldError(UntriedError):
    pass


class NoAgentError(UntriedError):
    pass


def require_tracing(agents: Agents, node: Key) -> None:
    """An older agent must not be sent a command that it cannot decode."""
    session = agents.session(node)
    if session and session.hello.capabilities.get(steps.FIREWALL, 1) < TRACING_VERSION:
        why = f"the agent of {node.name} ({session.hello.version}) is too old to look"
        raise AgentTooOldError(node.name, why, UPGRADE)


class Prober:
    def __init__(
        self, agents: Agents, key: Key, asked: Connection, members: Mapping[str, Member]
    ) -> None:
        self._agents, self._key, self._members = agents, key, members
        self._query = ProbeQuery(asked.port, asked.protocol)

    async def resolve(self, caller: End, name: str) -> ProbeResult:
        return await self._probe(caller, replace(self._query, name=name))

    async def connect(
        self, caller: End, targets: Sequence[End], server_names: dict[str, str]
    ) -> dict[End, Attempt]:
        addresses = tuple(dict.fromkeys(str(target.address) for target in targets))
        query = replace(
            self._query, addresses=addresses, server_names=server_names, identity=caller.service
        )
        attempts = (await self._probe(caller, query)).attempts
        missing = Attempt("failed", "mesh", "the agent did not try it")
        return {target: attempts.get(str(target.address), missing) for target in targets}

    async def _probe(self, caller: End, query: ProbeQuery) -> ProbeResult:
        node = self._key.sibling(caller.node or "")
        if self._members[node.name].via:
            why = f"{node.name} is external, so it has no agent to try from"
            raise NoAgentError(node.name, why, "try the connection on that machine")
        require_tracing(self._agents, node)
        inside = replace(query, instance=caller.instance if caller.contained else None)
        try:
            answer = await self._agents.ask(
                node, partial(Probe, query=inside), Probed, _PROBE_TIMEOUT
            )
        except NodemeshError as error:
            raise UntriedError(
                node.name, str(error), f"see `nodemesh doctor {node.name}`"
            ) from None
        return answer.result

    async def explain(self, trials: Sequence[Trial]) -> list[Trial]:
        """Add what the hosts at both ends saw of those that did not connect."""
        asked: defaultdict[str, dict[Packet, None]] = defaultdict(dict)
        for trial in trials:
            if trial.attempt.outcome != "connected" and not trial.dial.address.is_loopback:
                for node in filter(None, (trial.caller.node, self._host(trial.target))):
                    asked[node][trial.packet] = None
        answers = await asyncio.gather(*(self._explain(n, [*each]) for n, each in asked.items()))
        seen = dict(zip(asked, answers, strict=True))

        def completed(trial: Trial) -> Trial:
            near, _ = seen.get(trial.caller.node or "", ({}, ""))
            far, unknown = seen.get(self._host(trial.target) or "", ({}, ""))
            return dataclasses.replace(
                trial,
                near=near.get(trial.packet, trial.near),
                far=far.get(trial.packet, trial.far),
                far_unknown=unknown,
            )

        return [*map(completed, trials)]

    def _host(self, end: End) -> str | None:
        return end.node and (self._members[end.node].via or end.node)

    async def _explain(
        self, name: str, packets: Sequence[Packet]
    ) -> tuple[dict[Packet, Explanation], str]:
        """The host's explanations, or else why there are none."""
        packets = packets[:_MOST_EXPLAINED]
        node, question = self._key.sibling(name), partial(Explain, packets=tuple(packets))
        try:
            require_tracing(self._agents, node)
            answer = await self._agents.ask(node, question, Explained, _EXPLAIN_TIMEOUT)
        except NodemeshError as error:
            return {}, str(error)
        return dict(zip(packets, answer.explanations, strict=False)), ""
