"""Instances that an agent started before there was crun, as daemons under `unshare`.

Each runs on untouched. It gets a record, by which it is watched and stopped like any other.
"""

import signal
from collections.abc import Sequence

from nodemesh.agent.linux import daemons, programs
from nodemesh.agent.workloads import ended, records, stopping
from nodemesh.agent.workloads.records import Pid, Record
from nodemesh.protocol.programs import Program, Stop
from nodemesh.protocol.services import service_user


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


def exec_command(record: Record, init: Pid, command: Sequence[str]) -> list[str]:
    """The program's variables cannot be had without showing them to a root process."""
    namespaces = (f"--target={init.number}", "--mount", "--net", "--ipc", "--pid", "--wdns=/tmp")
    unprivileged = daemons.unprivileged(service_user(record.service))
    return [programs.locate("nsenter"), *namespaces, *unprivileged, *command]
