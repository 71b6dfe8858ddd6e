"""The process that `nodemesh agent run` becomes, which leaves the command line's 12 MB behind.

Its arguments are internal: the gateway, the token file or nothing, the log format, permissions.
"""

import asyncio
import sys
from pathlib import Path

from nodemesh import logs, syscalls
from nodemesh.agent import process
from nodemesh.agent.connection.gateway import parse_url
from nodemesh.errors import exit_on_error
from nodemesh.protocol.steps import Permission


def main(gateway: str, token_file: str, log_format: str, *allowed: str) -> None:
    syscalls.supply_missing()
    logs.configure(logs.LogFormat(log_format))
    token = Path(token_file) if token_file else None
    allowing = frozenset(map(Permission, allowed))
    asyncio.run(process.run(process.Settings(parse_url(gateway), token, allowing)))


if __name__ == "__main__":
    with exit_on_error():
        main(*sys.argv[1:])
