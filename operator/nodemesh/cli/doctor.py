"""`nodemesh doctor`."""

import os
from typing import Annotated

import typer

from nodemesh.cli import kubectl, options
from nodemesh.cli.output import paint, print_data
from nodemesh.errors import NodemeshError, one_line
from nodemesh.protocol.diagnosis import Connection, DoctorQuery, Verdict

_COLOURS = {"ok": "green", "note": "yellow", "fail": "red"}


def _show(findings: list[Verdict]) -> None:
    width = max(len(finding.node) for finding in findings)
    for finding in findings:
        result = paint(f"{finding.result.replace('fail', 'FAIL'):4}", _COLOURS[finding.result])
        print(f"{result}  {finding.node:{width}}  {finding.check:8}  {one_line(finding.message)}")
        if finding.remedy:
            print(f"{'':{width + 18}}-> {one_line(finding.remedy)}")


async def _examine_this_host(node: str | None) -> list[Verdict]:
    from nodemesh.agent.doctor import checkup
    from nodemesh.agent.process import STATE_FOLDER

    if os.geteuid() != 0:
        raise NodemeshError("only root can examine this host; use sudo, or name a node")
    return await checkup.examine_here(STATE_FOLDER, node)


def _is_this_host(node: str) -> bool:
    from nodemesh.agent.doctor import checkup
    from nodemesh.agent.process import STATE_FOLDER

    try:
        return checkup.held(STATE_FOLDER).node == node
    except (NodemeshError, OSError):
        return False


async def _ask(kube: kubectl.Flags, node: str, query: DoctorQuery) -> list[Verdict]:
    from nodemesh.api.node import Node
    from nodemesh.api.request import RequestAction
    from nodemesh.kube import requests

    async with kube.connect() as api:
        await requests.fetch(api, Node, node)
        return await requests.ask(api, RequestAction.DOCTOR, node, list[Verdict], query)


@kubectl.command
async def doctor(
    kube: kubectl.Flags,
    node: Annotated[str | None, typer.Argument(help="A Node. Default: this host.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="NODE", help="Trace a connection from here.")
    ] = None,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="To this node or service.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="To this port.")] = None,
    udp: Annotated[bool, typer.Option("--udp", help="By UDP, not TCP.")] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Examine this host, with no operator.")
    ] = False,
    output: options.Output = None,
) -> None:
    """Diagnose a node, or find what blocks a connection. Exit with 1 if a check fails."""
    if source and to and port and not (node or local):
        query = DoctorQuery(Connection(to, port, "udp" if udp else "tcp"))
        findings = await _ask(kube, source, query)
    elif source or to or port or udp:
        raise NodemeshError("--from, --to and --port go together, and without NODE or --local")
    elif local or node is None or (not any(kube) and _is_this_host(node)):
        findings = await _examine_this_host(node)
    else:
        findings = await _ask(kube, node, DoctorQuery())
    if output:
        print_data(findings, output)
    else:
        _show(findings)
    raise typer.Exit(any(finding.result == "fail" for finding in findings))
