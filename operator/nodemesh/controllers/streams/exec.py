"""Chooses the instance in which `nodemesh exec` runs its command."""

import re

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.streams.destination import Destination
from nodemesh.errors import NodemeshError, some
from nodemesh.protocol import codec, streams
from nodemesh.protocol.exec import ExecQuery, ExecTarget


async def choose_instance(store: Store, agents: Agents, key: Key, arguments: str) -> Destination:
    query, service = codec.decode(arguments, ExecQuery), store.services.get(key)
    if service is None:
        raise NodemeshError(f"there is no NodeService {key}; see `kubectl get nodeservices`")
    if service.spec.external:
        raise NodemeshError(f"{key} is external, so nodemesh runs no instance of it")
    placed = store.records.services[key].instances
    nodes = {name: one.node for name, one in placed.items() if not one.waiting}
    if not nodes:
        raise NodemeshError(f"{key} has no instance; see `kubectl get nodeservices`")
    matching = [n for n in nodes if query.node in (None, nodes[n]) and query.instance in (None, n)]
    if not matching:
        listed = some([f"{name} on {node}" for name, node in sorted(nodes.items())])
        raise NodemeshError(f"{key} has no such instance; it has {listed}")

    def fitness(name: str) -> tuple[bool, ...]:
        node = key.sibling(nodes[name])
        session = agents.session(node)
        if session is None:
            return ()
        state, capable = session.report.instances.get(name), session.hello.capabilities
        if state is None or state.stopped:
            return (False,)
        return (True, streams.EXEC in capable, state.ready, not state.retiring)

    chosen = max(sorted(matching), key=fitness)
    activity = f"runs {recorded_name(query.program)} in the instance {chosen}"
    return Destination(nodes[chosen], streams.EXEC, ExecTarget(query.program, chosen), activity)


def recorded_name(program: str) -> str:
    """A whole command line that was quoted as one word by mistake may hold a secret."""
    return re.sub(r"(?s)[\s=].*", "...", program)[:200]
