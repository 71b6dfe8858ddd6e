"""Collects the output of a service's instances from their hosts."""

import asyncio
from functools import partial

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.protocol import codec
from nodemesh.protocol.logs import InstanceLog, LogQuery
from nodemesh.protocol.messages import MAX_LOG_BYTES, LogText, ReadLog

# The answer is stored in an object, and JSON may take six bytes for one.
_ALL_TOGETHER = 160 * 1024


async def logs(store: Store, agents: Agents, key: Key, arguments: str) -> list[InstanceLog]:
    query, service = codec.decode(arguments, LogQuery), store.services.get(key)
    if service is None:
        raise NodemeshError(f"there is no NodeService {key}; see `kubectl get nodeservices`")
    if service.spec.external:
        raise NodemeshError(f"{key} is external, so its output is wherever its own host keeps it")
    placed = store.records.services[key].instances
    nodes = {name: p.node for name, p in placed.items() if query.node in (None, p.node)}
    if not nodes:
        where = f" on {query.node}" if query.node else ""
        raise NodemeshError(f"{key} has no instance{where}; see `kubectl get nodeservices`")
    limit = min(MAX_LOG_BYTES, _ALL_TOGETHER // len(nodes))

    async def read(instance: str, node: str) -> InstanceLog:
        command = partial(
            ReadLog, instance=instance, limit=limit, after=query.cursors.get(instance)
        )
        try:
            answer = await agents.ask(key.sibling(node), command, LogText)
        except NodemeshError as error:
            return InstanceLog(instance, node, error=str(error))
        return InstanceLog(instance, node, answer.text[-limit:], answer.cursor)

    return await asyncio.gather(*(read(*entry) for entry in sorted(nodes.items())))
