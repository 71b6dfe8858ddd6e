"""Instances that an agent started before there was crun, as daemons under `unshare`.

Each runs on untouched. It gets a record, by which it is watched and stopped like any other.
"""

import signal

from nodemesh.agent.linux import daemons
from nodemesh.agent.workloads import ended, records, stopping
from nodemesh.agent.workloads.records import Record
from nodemesh.protocol.programs import Program, Stop


def names() -> set[str]:
    return {name for name in daemons.names() if name.startswith(records.INSTANCE)}


def adopt(name: str, service: str, program: Program | None) -> None:
    if records.read(name) or name not in names():
        return
    leader = daemons.pid_of(name)
    init = next(iter(stopping.children(leader)), None) if leader else None
    record = Record(
        records.FORMAT_VERSION,
        service,
        Stop(),
        signal.SIGTERM.value,
        engine="unshare",
        sources=program.sources if program else {},
        init=init,
        launched=True,
    )
    daemons.private_folder(records.FOLDER / name)
    records.write(name, record)


def release(name: str) -> None:
    """It has ended, so its log moves to where its next start goes on with it."""
    ended.move_log(daemons.folder_of(name), records.FOLDER / name)
    daemons.forget(name)
