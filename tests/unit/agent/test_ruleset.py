"""The rendered firewall lets through what its rules name, in few lines."""

import random
from ipaddress import IPv4Address, IPv4Network
from itertools import product

import pytest

from nodemesh.agent.features.firewall import ruleset
from tests.support.rulesets import PORTS, random_assignment


def admitted_by(objects, chain, packet):
    """The names of the users' rules that match the packet."""
    sets = {f"@{o['set']['name']}": o["set"].get("elem", []) for o in objects if "set" in o}

    def holds(match):
        payload = match["left"]["payload"]
        value = packet.get((payload["protocol"], payload["field"]))
        elements = sets.get(str(match["right"]), [match["right"]])
        spans = (e["range"] if isinstance(e, dict) else (e, e) for e in elements)
        kind = type(value)
        return value is not None and any(kind(a) <= value <= kind(b) for a, b in spans)

    return {
        rule["comment"].removeprefix("rule ")
        for rule in (o["rule"] for o in objects if "rule" in o)
        if rule["chain"] == chain and rule["comment"].startswith("rule ")
        if all(holds(statement["match"]) for statement in rule["expr"] if "match" in statement)
    }


@pytest.mark.parametrize("seed", range(10))
def test_the_sets_admit_exactly_what_each_rule_names(seed):
    wanted = random_assignment(random.Random(seed))
    objects, mesh = list(ruleset.render(wanted, None)), wanted.mesh
    inner, lan = wanted.me.workload_cidr[2], IPv4Address("192.168.1.7")

    def opens(rule, target, protocol, port):
        named = any(p.protocol == protocol and p.first <= port <= p.last for p in rule.ports)
        group = rule.targets
        outer = "outer" in group.services and (protocol, port) == ("tcp", 80)
        return (named or not rule.ports) and {
            wanted.me.address: "n0" in group or outer,
            inner: "inner" in group.services,
            lan: any(lan in block for block in group.cidrs),
        }[target]

    for target, protocol, port in product((wanted.me.address, inner, lan), ("tcp", "udp"), PORTS):
        packet = {("ip", "daddr"): target, (protocol, "dport"): port}
        rules = {n: r for n, r in mesh.firewall.rules.items() if opens(r, target, protocol, port)}
        for node in ("n1", "n2", "n8"):
            packet["ip", "saddr"] = mesh.members[node].address
            expected = {name for name, rule in rules.items() if node in rule.sources}
            assert admitted_by(objects, "from-mesh", packet) == expected
        for client in map(IPv4Address, ("8.8.8.8", "192.168.2.0", "192.168.3.0")):
            packet["ip", "saddr"] = client
            expected = {
                name
                for name, rule in rules.items()
                if target != lan and any(client in IPv4Network(b) for b in rule.sources.cidrs)
            }
            assert admitted_by(objects, "arriving", packet) == expected


def test_the_number_of_lines_does_not_grow_with_nodes_instances_or_ports():
    wanted = random_assignment(random.Random(1), nodes=200, rules=64)
    lines = [o for o in ruleset.render(wanted, None) if "rule" in o]
    assert 32 < sum(line["rule"]["comment"].startswith("rule ") for line in lines) <= 2 * 64
