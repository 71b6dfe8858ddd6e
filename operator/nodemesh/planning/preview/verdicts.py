"""Explains whether the mesh's own firewall lets one connection through."""

from ipaddress import IPv4Address, IPv4Network

from nodemesh.protocol import access
from nodemesh.protocol.diagnosis import Dial, Verdict
from nodemesh.protocol.mesh import Assignment


def _admits(opening: access.Opening, source: IPv4Address, dial: Dial) -> bool:
    return any(source in IPv4Network(block) for block in opening.sources) and any(
        any(dial.address in IPv4Network(block) for block in target.blocks)
        and access.covers(target.ports, dial.protocol, dial.port)
        for target in opening.targets
    )


def judge(target: Assignment, source: str, to: str, dial: Dial) -> Verdict:
    """`target` is the node that guards the address, and `to` is a node or a service."""
    protocol = dial.protocol.upper()
    what = f"{protocol} port {dial.port} from {source} to {to}"
    for service, address, port in access.closures(target):
        if (address, port, "tcp") == (dial.address, dial.port, dial.protocol):
            remedy = "call it from a listed service by mutual TLS, or make the policy Permissive"
            message = f"the Strict mTLS policy of {service} closes {what}"
            return Verdict(target.node, "rule", "fail", message, remedy)
    if source == target.node:
        return Verdict(target.node, "rule", "ok", "a host needs no rule to reach what it runs")
    for opening in access.openings(target):
        if _admits(opening, target.mesh.members[source].address, dial):
            return Verdict(target.node, "rule", "ok", f"{opening.label} allows {what}")
    side = "nodes" if to in target.mesh.members else "services"
    rule = (
        f"{{name: allow-{dial.port}, from: {{nodes: [{source}]}}, to: {{{side}: [{to}]}}, "
        f"ports: [{{protocol: {protocol}, port: {dial.port}}}]}}"
    )
    remedy = f"add to spec.firewall.rules: {rule}"
    return Verdict(target.node, "rule", "fail", f"no rule allows {what}", remedy)
