"""Sends the command that a node's state machine chose, and returns the outcome."""

import time

from nodemesh import metrics
from nodemesh.gateway.session import ProtocolError, Session
from nodemesh.planning.node.attempts import Failure
from nodemesh.planning.node.progress import Command, Verb
from nodemesh.protocol.messages import Applied, Apply, Inspect, Inspected, Leave, Left


async def _apply(session: Session, command: Command, timeout: float) -> Applied:
    target, (held, held_view) = command.target, command.base or (None, None)
    patch = target.view.patch_from(held_view) if target.view else {}
    started = time.monotonic()
    answer = await session.ask(lambda n: Apply(n, target.position, patch, held), Applied, timeout)
    metrics.APPLY_SECONDS.observe(time.monotonic() - started)
    return answer


async def send(
    session: Session, command: Command, timeout: float
) -> Applied | Inspected | Left | Failure:
    """Raises DisconnectedError if the connection ends first."""
    try:
        if command.verb is Verb.APPLY:
            return await _apply(session, command, timeout)
        if command.verb is Verb.INSPECT:
            return await session.ask(Inspect, Inspected, timeout)
        left = await session.ask(Leave, Left, timeout)
    except ProtocolError as error:
        return Failure(str(error))
    except TimeoutError:
        return Failure(f"the agent did not answer within {timeout:g} s")
    return left if left.error is None else Failure(left.error)
