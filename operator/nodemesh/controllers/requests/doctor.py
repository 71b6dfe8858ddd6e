"""Finds out what ails a node, or what stops one connection. Peers speak for a silent host."""

import asyncio
import contextlib
import time
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError, some
from nodemesh.planning.core.desired import Desired
from nodemesh.planning.preview import verdicts
from nodemesh.planning.status.conditions import READY
from nodemesh.protocol import codec
from nodemesh.protocol.diagnosis import Connection, Dial, DoctorQuery, Verdict
from nodemesh.protocol.messages import Examine, Examined, Ping, Pong, Survey, Surveyed

_WITNESSES = 3
_PING_TIMEOUT, _SURVEY_TIMEOUT, _EXAMINE_TIMEOUT = 4, 6, 18
_TOLERATED_SKEW = 30


def _status(store: Store, key: Key) -> Verdict:
    node = store.nodes.get(key)
    if node is None:
        raise NodemeshError(f"there is no Node {key}; see `kubectl get meshnodes`")
    ready = node.status.condition(READY)
    message = f"{ready.reason}: {ready.message}" if ready else "it has no status yet"
    if node.status.holds(READY):
        return Verdict(key.name, "status", "ok", message)
    remedy = f"once the cause is gone, run `nodemesh reconcile --node {key.name}`"
    return Verdict(key.name, "status", "fail", message, remedy if node.status.attempts else None)


async def _silent(agents: Agents, key: Key, desired: Desired) -> Verdict:
    connected = (n for n in desired.members if n != key.name and agents.session(key.sibling(n)))

    async def hears(witness: str) -> bool | None:
        with contextlib.suppress(NodemeshError):
            question = partial(Survey, only=(key.name,))
            links = (
                await agents.ask(key.sibling(witness), question, Surveyed, _SURVEY_TIMEOUT)
            ).links
            return bool(links.direct or links.relayed)
        return None

    witnesses = sorted(connected)[:_WITNESSES]
    heard = dict(zip(witnesses, await asyncio.gather(*map(hears, witnesses)), strict=True))
    remedy = "run `nodemesh doctor --local` on the host"
    if reached := [name for name in witnesses if heard[name]]:
        message = (
            f"the host answers {some(reached)} through the tunnel, so its agent is stopped, "
            "or cannot reach the gateway"
        )
        remedy = "run `systemctl start nodemesh-agent` on the host, and read that unit's log"
    elif tried := [name for name in witnesses if heard[name] is False]:
        message = f"neither the operator nor {some(tried)} hears the host: it is off, or cut off"
        remedy = f"check its power, cable and uplink; from its console, {remedy}"
    else:
        message = "the agent is not connected, and no peer could be asked about the host"
    return Verdict(key.name, "agent", "fail", message, remedy)


def _clock(node: str, theirs: float, before: float, after: float) -> Verdict:
    """The agent read its clock at some moment between the two of ours."""
    skew = theirs - min(max(theirs, before), after)
    if abs(skew) <= _TOLERATED_SKEW:
        return Verdict(node, "clock", "ok", f"within {_TOLERATED_SKEW} s of the operator's")
    message = f"{abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the operator's"
    return Verdict(node, "clock", "fail", message, "run `timedatectl set-ntp true` on the host")


async def _examine(
    agents: Agents, key: Key, desired: Desired, peer: str | None = None, dial: Dial | None = None
) -> list[Verdict]:
    if via := desired.members[key.name].via:
        message = "it is external, so it has no agent to ask"
        return [Verdict(key.name, "agent", "note", message, f"see `nodemesh doctor {via}`")]
    before = time.time()
    try:
        pong = await agents.ask(key, Ping, Pong, _PING_TIMEOUT)
    except NodemeshError:
        return [await _silent(agents, key, desired)]
    clock = [_clock(key.name, pong.time, before, time.time())] if pong.time and not peer else []
    offline = tuple(name for name in desired.members if not agents.session(key.sibling(name)))
    question = partial(Examine, peer=peer, offline=offline, dial=dial)
    try:
        answer = await agents.ask(key, question, Examined, _EXAMINE_TIMEOUT)
    except NodemeshError as error:
        remedy = "see `journalctl -u nodemesh-agent` on the host"
        return [Verdict(key.name, "agent", "fail", str(error), remedy)]
    found = [replace(finding, node=key.name) for finding in answer.findings]
    return [Verdict(key.name, "agent", "ok", "the agent answers"), *found, *clock]


async def _trace(
    store: Store, agents: Agents, key: Key, desired: Desired, asked: Connection
) -> list[Verdict]:
    members = desired.members
    if asked.to in members:
        node, address = asked.to, members[asked.to].address
    elif (service := desired.views.of(key.name).get(f"services/{asked.to}")) and service.instances:
        # One on another node has more in its way.
        chosen = min(service.instances.values(), key=lambda i: (i.retiring, i.node == key.name))
        node, address = chosen.node, chosen.address
    else:
        raise NodemeshError(
            f"{asked.to} is no peer of {key.name}, and no service with an instance in its "
            "cluster; see `nodemesh status`"
        )
    dial = Dial(address, asked.port, asked.protocol)
    guard = members[node].via or node
    target = desired.views.of(guard).assignment()
    rule = verdicts.judge(target, key.name, asked.to, dial)
    ends = {key.name: node, node: key.name}
    reports = await asyncio.gather(
        *(_examine(agents, key.sibling(end), desired, other, dial) for end, other in ends.items())
    )
    statuses = [
        _status(store, key.sibling(end)) for end in ends if store.nodes.get(key.sibling(end))
    ]
    found = [*statuses, *(finding for report in reports for finding in report)]
    shown = (f for f in found if f.result != "ok" or f.check not in ("status", "agent"))
    return [rule, *sorted(shown, key=lambda finding: finding.check == "connect")]


async def doctor(
    store: Store, agents: Agents, plans: Plans, key: Key, arguments: str
) -> list[Verdict]:
    connection = codec.decode(arguments, DoctorQuery).connection
    status, member = _status(store, key), store.records.nodes[key].membership
    plan = plans.get(key.sibling(member.cluster)) if member else None
    desired = plan.desired if plan and key.name in plan.desired.members else None
    if desired is None and connection:
        raise NodemeshError(f"{key} is no peer in any mesh yet ({status.message})")
    if desired and connection:
        return await _trace(store, agents, key, desired, connection)
    return [status, *(await _examine(agents, key, desired) if desired else ())]
