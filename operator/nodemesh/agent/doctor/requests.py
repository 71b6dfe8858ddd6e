"""Answers the requests by which `doctor` and `graph` question a host."""

import time
from functools import partial
from pathlib import Path

from nodemesh.agent.core.subsystem import Handlers
from nodemesh.agent.doctor.checkup import Checkup, held, survey
from nodemesh.agent.doctor.explain import explain
from nodemesh.agent.doctor.probe import probe
from nodemesh.agent.features.firewall import counters
from nodemesh.protocol import messages


def handlers(folder: Path) -> Handlers:
    return {
        messages.Ping: _ping,
        messages.Survey: partial(_survey, folder),
        messages.Examine: partial(_examine, folder),
        messages.Probe: partial(_probe, folder),
        messages.Explain: partial(_explain, folder),
        messages.ReadCounters: partial(_read_counters, folder),
    }


async def _ping(request: messages.Ping) -> messages.Pong:
    return messages.Pong(request.id, time.time())


async def _survey(folder: Path, request: messages.Survey) -> messages.Surveyed:
    return messages.Surveyed(request.id, await survey(held(folder), request.only))


async def _examine(folder: Path, request: messages.Examine) -> messages.Examined:
    wanted, dial = held(folder), request.dial
    peers = {request.peer, *request.more_peers} if request.peer else set()
    checkup = Checkup(wanted, peers, request.offline)
    await checkup.firewalls(dial)
    if not peers or peers & wanted.peers.keys():
        await checkup.paths()
    if not peers:
        await checkup.names()
        await checkup.etcd(folder)
    elif dial and (
        request.peer == wanted.node
        or not (dial.address == wanted.me.address or dial.address in wanted.me.workload_cidr)
    ):
        await checkup.dial(dial)  # Only an older operator asks for this.
    return messages.Examined(request.id, tuple(checkup.findings))


async def _probe(folder: Path, request: messages.Probe) -> messages.Probed:
    return messages.Probed(request.id, await probe(folder, held(folder), request.query))


async def _explain(folder: Path, request: messages.Explain) -> messages.Explained:
    return messages.Explained(request.id, await explain(held(folder), request.packets))


async def _read_counters(folder: Path, request: messages.ReadCounters) -> messages.CountersRead:
    return messages.CountersRead(request.id, await counters.read(held(folder)))
