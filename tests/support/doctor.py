"""Running `doctor`, and random clusters whose connections it explains."""

import json
from ipaddress import IPv4Network

import yaml
from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.planning.core.desired import Desired
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord, Traits
from nodemesh.planning.features import build_views
from nodemesh.planning.tracing.rules import Firewalls
from nodemesh.protocol.directory import Directory
from nodemesh.protocol.messages import Position
from tests.support.planning import fleet


def _by_check(done, result):
    found = {}
    for f in json.loads(done.stdout or "[]"):
        if f["result"] == result:
            key, line = f"{f['node']} {f['check']}", f"{f['message']} -> {f.get('remedy')}"
            found[key] = f"{found[key]}\n{line}" if key in found else line
    return found


def failures(done):
    assert json.loads(done.stdout or "[]"), done.stderr
    failed = _by_check(done, "fail")
    assert done.returncode == bool(failed)
    return failed


def notes(done):
    return _by_check(done, "note")


def doctor(team, *arguments):
    return failures(team.cli("doctor", *arguments, "-ojson"))


def proposed(remedy):
    return yaml.safe_load(remedy.partition("spec.firewall.rules: ")[2].partition("\n")[0])


# n0 runs an instance of each service, and has the LAN and the laptop n3 behind it.
LAN = IPv4Network("192.168.7.0/24")
MEMBERS = fleet(4)
MEMBERS["n0"] = replace(MEMBERS["n0"], routes=(LAN,))
MEMBERS["n1"] = replace(MEMBERS["n1"], traits=Traits("control-plane"))
MEMBERS["n3"] = replace(MEMBERS["n3"], addresses=(), via="n0")
TRAITS = {name: member.traits for name, member in MEMBERS.items()}
PORTS = [(protocol, port) for protocol in ("tcp", "udp") for port in (53, 80, 81, 5432)]


def _service(number, *nodes, external=False):
    spec = {"cluster": "c", "ports": [{"name": "http", "port": 80}]}
    spec |= {"external": {"nodes": nodes}} if external else {"command": ["/bin/true"]}
    instances = {
        f"{number}{node[1]:0>9}": InstanceRecord(
            node, "v", MEMBERS[node].address if external else MEMBERS[node].workload_cidr[number]
        )
        for node in nodes
    }
    return ServiceRecord("c", version="v", versions={"v": spec}, instances=instances)


SERVICES = {
    "web": _service(2, "n0", "n1"),
    "db": _service(3, "n0", "n2"),
    "no": _service(4, "n0", "n1"),  # YAML would read this name as false.
    "outer": _service(5, "n0", "n2", external=True),
}


def random_spec(chance):
    def some(values):
        return chance.sample(sorted(values), chance.randint(1, 2))

    def side(*more):
        by_node = ({"nodes": some(MEMBERS)}, {"roles": ["worker"]}, {"all": True})
        return chance.choice([*by_node, *[{"services": some(SERVICES)}] * 3, *more])

    def ports():
        for protocol, port in some(PORTS):
            yield {
                "protocol": protocol.upper(),
                "port": port,
                "endPort": port + chance.randint(0, 1),
            }

    rules = [
        {"name": name, "from": side(), "to": side({"cidrs": ["192.168.7.0/29"]})}
        | ({"ports": [*ports()]} if chance.random() < 0.8 else {})
        for name in ("allow-80", "web-to-db-80", *(f"r{n}" for n in range(chance.randint(0, 8))))
    ]
    action = "Allow" if chance.random() < 0.1 else "Deny"
    policies = {"p": {"to": chance.choice(["db", "outer"]), "from": ["web"]}}
    return {
        "firewall": {"rules": rules, "defaultAction": action},
        "mtlsPolicies": policies if chance.random() < 0.4 else {},
    }


class Planned:
    """A spec as the real planner turns it into views, and the ends between which it decides."""

    def __init__(self, spec, services=SERVICES):
        self.spec = NodeClusterSpec.model_validate(spec)
        views = build_views(Sources("c", self.spec, "id", "key", MEMBERS, services))
        self.desired = Desired(Position("id", 1, "digest"), views)
        self.directory = directory = Directory(views.of("n0").assignment().mesh)
        instances = [end for service in services for end in directory.instances(service)]
        self.callers = [*map(directory.node, MEMBERS), *instances]
        self.targets = [*self.callers, *(directory.of(LAN[n]) for n in (5, 9))]

    def rulings(self, protocol, port):
        """A host reaches its own LAN directly, and every other through the mesh."""
        ways = {
            (caller, target): "outside" if target.on_lan and caller.node == "n0" else "mesh"
            for caller in self.callers
            for target in self.targets
        }
        return Firewalls(self.desired, protocol, port).judge_all(ways, ())
