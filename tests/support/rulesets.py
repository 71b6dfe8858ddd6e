"""Firewalls that are large or awkward."""

from ipaddress import IPv4Address, IPv4Network

from nodemesh.protocol.mesh import (
    Assignment,
    Bgp,
    Firewall,
    Group,
    Member,
    Mesh,
    Network,
    PortRange,
    Rule,
)
from nodemesh.protocol.services import Instance, NamedPort, Service

NETWORK = Network(IPv4Network("10.240.0.0/16"), IPv4Network("10.208.0.0/12"), "mesh0", 51820)
_CIDRS = ("0.0.0.0/0", "0.0.0.0/1", "128.0.0.0/1", "192.168.0.0/16", "192.168.1.0/24")
_CIDRS += ("192.168.2.0/24", "192.168.1.7/32", "255.255.255.255/32")
PORTS = (1, 2, 3, 79, 80, 81, 255, 256, 511, 65534, 65535)


def first_port(rule, position):
    return 1000 + 3 * (64 * rule + position)


def rules_at_the_limits(source, target):
    """256 rules of 64 ranges. No two ranges touch, so none can be merged or shared."""

    def ports(rule):
        for position in range(64):
            first, protocol = first_port(rule, position), "UDP" if position % 2 else "TCP"
            yield {"protocol": protocol, "port": first, "endPort": first + 1}

    sides = {"from": {"nodes": [source]}, "to": {"nodes": [target]}}
    return [{"name": f"r{rule}", **sides, "ports": [*ports(rule)]} for rule in range(256)]


def random_assignment(chance, nodes=9, rules=12):
    """The node n0 is a speaker and a relay, and offers a LAN. Ranges overlap and touch."""
    members = {
        f"n{n}": Member(
            NETWORK.cidr[n + 1],
            IPv4Network((int(NETWORK.workload_cidr[256 * n]), 24)),
            "A" * 43 + "=",
            relay=n == 0,
            routes=(IPv4Network("192.168.0.0/22"),) if n == 0 else (),
        )
        for n in range(nodes)
    }
    own = (NamedPort("own", "tcp", 80),)
    services = {
        "inner": Service(
            {
                f"{n:010x}": Instance(k, m.workload_cidr[2])
                for n, (k, m) in enumerate(members.items())
            }
        ),
        "outer": Service({"f" * 10: Instance("n0", IPv4Address("10.240.0.1"), own)}, external=True),
    }

    def some(values):
        return tuple(chance.sample(values, chance.randint(1, len(values))))

    def side():
        return chance.choice(
            [
                Group(everyone=True),
                Group(nodes=dict.fromkeys(some([*members]), True)),
                Group(services=some([*services, "unknown"])),
                Group(cidrs=tuple(map(IPv4Network, some(_CIDRS)[:3]))),
            ]
        )

    def ports():
        for _ in range(chance.randint(0, 5)):
            yield PortRange(chance.choice(["tcp", "udp"]), *sorted(chance.choices(PORTS, k=2)))

    firewall = Firewall(rules={f"r{n}": Rule(side(), side(), (*ports(),)) for n in range(rules)})
    mesh = Mesh(NETWORK, firewall, members, "mesh.internal", "key", services, bgp=Bgp(1, ("n0",)))
    return Assignment("n0", mesh)
