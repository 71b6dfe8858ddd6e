"""Whether a host that is in maintenance can be switched off."""

from collections.abc import Mapping

from nodemesh.api.node import CAN_SWITCH_OFF
from nodemesh.errors import one_line
from nodemesh.planning.disruption import progress
from nodemesh.planning.disruption.fleet import Fleet
from nodemesh.planning.disruption.record import Disruption, Impact
from nodemesh.planning.disruption.verdict import Judge
from nodemesh.planning.status.conditions import Finding


def findings(fleet: Fleet, taken: Mapping[str, Disruption]) -> dict[str, Finding]:
    """By node. One that is not connected may be off already, and so gets none."""
    judge = Judge(fleet, taken)
    connected = (node for node, host in fleet.hosts.items() if host.report)
    return {node: _finding(judge, node) for node in connected if fleet.in_maintenance(node)}


def _finding(judge: Judge, node: str) -> Finding:
    fleet, verdict = judge.fleet, judge.verdict(node, Impact.REBOOT)
    moving = (
        service
        for service in progress.to_withdraw(fleet, node)
        if node not in fleet.schedules[service.name].targets
    )
    if cause := progress.still_running(fleet, node, moving):
        return Finding(CAN_SWITCH_OFF, False, "Draining", cause)
    if verdict.losses:
        return Finding(CAN_SWITCH_OFF, False, "CannotBeSpared", one_line("; ".join(verdict.losses)))
    if cause := verdict.wait or judge.holder(node):
        return Finding(CAN_SWITCH_OFF, False, "Waiting", cause)
    return Finding(CAN_SWITCH_OFF, True, "Spared", "the services and the quorum can do without it")
