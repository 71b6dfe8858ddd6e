"""The requests by which `doctor` and `graph` question a host."""

import time
from functools import partial
from pathlib import Path

from nodemesh.agent.core.subsystem import Handlers
from nodemesh.agent.doctor import checkup
from nodemesh.protocol.messages import Examine, Examined, Ping, Pong, Survey, Surveyed


def handlers(folder: Path) -> Handlers:
    return {Ping: _ping, Survey: partial(_survey, folder), Examine: partial(_examine, folder)}


async def _ping(request: Ping) -> Pong:
    return Pong(request.id, time.time())


async def _survey(folder: Path, request: Survey) -> Surveyed:
    return Surveyed(request.id, await checkup.survey(checkup.held(folder), request.only))


async def _examine(folder: Path, request: Examine) -> Examined:
    wanted, dial = checkup.held(folder), request.dial
    examination = checkup.Checkup(wanted, [request.peer] if request.peer else (), request.offline)
    await examination.firewalls(dial)
    if request.peer is None or request.peer in wanted.peers:
        await examination.paths()
    if dial is None:
        await examination.names()
        await examination.etcd(folder)
    elif request.peer == wanted.node or not (
        dial.address == wanted.me.address or dial.address in wanted.me.workload_cidr
    ):
        await examination.dial(dial)
    return Examined(request.id, tuple(examination.findings))
