"""Answers the requests of `nodemesh top` and `nodemesh logs --previous`."""

import time

from nodemesh.agent.core.subsystem import Handlers
from nodemesh.agent.workloads import ended, records
from nodemesh.agent.workloads.isolation import usage
from nodemesh.agent.workloads.process import Process
from nodemesh.errors import one_line
from nodemesh.protocol.logs import EndedInstance
from nodemesh.protocol.messages import EndedListed, ListEnded, Measure, Measured


async def _measure(request: Measure) -> Measured:
    processes = {key: Process(records.INSTANCE + key) for key in request.instances}
    processes |= {key: Process(records.JOB + key) for key in request.jobs}
    found = {
        key: usage.read(process.cgroups(), process.out_of_memory_kills)
        for key, process in processes.items()
    }
    return Measured(request.id, time.monotonic(), found)


async def _list_ended(request: ListEnded) -> EndedListed:
    instances = (
        EndedInstance(one.key, one.time, one_line(one.last_exit))
        for one in ended.ended(request.service)
        if not one.job
    )
    return EndedListed(request.id, tuple(instances))


HANDLERS: Handlers = {Measure: _measure, ListEnded: _list_ended}
