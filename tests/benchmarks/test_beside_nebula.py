"""nodemesh and Debian's Nebula on the same hosts, each timed until packets really get through."""

import os
import sys
import time
from statistics import median

import psutil
import pytest

from tests.benchmarks import clock, nebula, stream
from tests.benchmarks.figures import record
from tests.support.waiting import eventually, throughout

HOSTS = int(os.environ.get("NODEMESH_TEST_HOSTS", "10"))
JOINS = 3
# The first is open from the start, and each firewall change opens one more.
PORTS = range(7100, 7101 + clock.SAMPLES)
REST_SECONDS = 1

# While a tunnel is up and has no routes yet, the firewall keeps an answer off the uplink, and
# sending it fails.
_ECHO = """
import contextlib, select, socket, sys
servers = [socket.socket(type=socket.SOCK_DGRAM) for _ in sys.argv[1:]]
for server, port in zip(servers, sys.argv[1:]): server.bind(("", int(port)))
print(1, flush=True)
while True:
    for server in select.select(servers, [], [])[0]:
        with contextlib.suppress(PermissionError): server.sendto(*server.recvfrom(100))
"""
# It asks twenty times a second, and prints the time at which the last address answered.
_REACH = """
import contextlib, select, socket, sys, time
port, waiting = int(sys.argv[1]), set(sys.argv[2:])
client, end = socket.socket(type=socket.SOCK_DGRAM), time.time() + 300
print("asking", flush=True)
while waiting and time.time() < end:
    for address in waiting:
        with contextlib.suppress(OSError): client.sendto(address.encode(), (address, port))
    while waiting and select.select([client], [], [], 0.05)[0]:
        waiting.discard(client.recv(100).decode())
print("unanswered:" + ",".join(waiting) if waiting else time.time(), flush=True)
"""


def open_ports(last):
    return [("tcp", stream.PORT), *(("udp", port) for port in range(PORTS[0], last + 1))]


class Nodemesh:
    """Its hosts have enrolled before any clock starts."""

    def __init__(self, team):
        self._team = team

    def address(self, machine):
        return f"10.240.1.{machine.number}"

    def prepare(self, machines):
        for machine in machines:
            self.add(machine)

    def form(self, _):
        self._team.add_cluster(firewall=self._firewall(PORTS[0]))

    def add(self, machine):
        self._team.add_node(machine.name, address=self.address(machine))

    def open_port(self, port):
        self._team.edit_cluster(firewall=self._firewall(port))

    def settle(self, machines):
        self._team.wait_active(len(machines), timeout=300)
        self._team.settle()

    def memory_mb(self, machine):
        """The agent with all its daemons."""
        agent, init = psutil.Process(machine.agent.pid), psutil.Process(machine.init.pid)
        processes = {agent, *agent.children(recursive=True), *init.children(recursive=True)}
        return sum(clock.rss_mb(process.pid) for process in processes)

    def _firewall(self, last):
        ports = [{"protocol": kind.upper(), "port": port} for kind, port in open_ports(last)]
        rule = {"name": "open", "from": {"all": True}, "to": {"all": True}, "ports": ports}
        return {"rules": [rule]}


class Nebula:
    """Its files are written straight to each host's disk, so no time goes into sending them."""

    def __init__(self, machines, folder):
        self._network, self.address = nebula.Network(machines[0], folder), nebula.address
        for machine in machines:
            self._network.sign(machine)

    def prepare(self, _):
        self.open_port(PORTS[0])

    def form(self, machines):
        for machine in machines:
            self.add(machine)

    def add(self, machine):
        self._network.start(machine)

    def open_port(self, port):
        self._network.allow(open_ports(port))

    def settle(self, _):
        """It has no status to wait for."""

    def memory_mb(self, machine):
        return clock.rss_mb(self._network.daemons[machine].pid)


def until_reached(mesh, targets, port, action, argument):
    """The seconds from the action until each host is answered by all of its targets."""
    logs = [
        client.spawn(sys.executable, "-IS", "-c", _REACH, port, *map(mesh.address, servers)).log
        for client, servers in targets.items()
    ]

    def times():
        return [float(line) for log in logs for line in log.read_text().split()[1:]]

    eventually(lambda: all(log.read_text() for log in logs))
    throughout(lambda: not times(), REST_SECONDS)
    began = time.time()
    action(argument)
    eventually(lambda: len(times()) == len(logs), 300)
    return max(times()) - began


def measure(mesh, first, late):
    mesh.prepare(first)
    pairs = {machine: [other for other in first if other is not machine] for machine in first}
    form = until_reached(mesh, pairs, PORTS[0], mesh.form, first)
    ring = {machine: [first[position - 1]] for position, machine in enumerate(first)}
    changes, joins, members = [], [], [*first]
    for port in PORTS[1:]:
        mesh.settle(members)
        changes.append(until_reached(mesh, ring, port, mesh.open_port, port))
    for machine in late:
        mesh.settle(members)
        joins.append(until_reached(mesh, {machine: members}, PORTS[0], mesh.add, machine))
        members.append(machine)
    mesh.settle(members)
    time.sleep(REST_SECONDS)
    print(f"{type(mesh).__name__}: changes {changes}, joins {joins}")
    return {
        "form_seconds": form,
        "join_seconds": median(joins),
        "firewall_seconds": median(changes),
        "rss_mb": median(map(mesh.memory_mb, first)),
    }


@pytest.mark.timeout(1800)
def test_beside_nebula(team, rack, tmp_path):
    nebula.unpack()
    machines = [rack.enrolled(f"node-{number}") for number in range(HOSTS + JOINS)]
    for machine in machines:
        eventually(machine.spawn(sys.executable, "-IS", "-c", _ECHO, *PORTS).log.read_text)
        eventually(lambda machine=machine: "is connected to" in machine.agent_log())
    meshes = {"nebula": Nebula(machines, tmp_path), "nodemesh": Nodemesh(team)}
    rows = {name: measure(m, machines[:HOSTS], machines[HOSTS:]) for name, m in meshes.items()}

    _, sender, receiver, *_ = machines
    stream.listen(receiver)
    speeds = {name: [] for name in meshes}
    for _ in range(clock.SAMPLES):  # They take turns, so that both meet the same noise.
        for name, mesh in meshes.items():
            speeds[name].append(stream.megabits(sender, mesh.address(receiver)))
    figures = {"hosts": HOSTS, "nebula_version": nebula.version()}
    for name, row in rows.items():
        row["mbit"] = median(speeds[name])
        figures |= {f"{name}_{key}": value for key, value in row.items()}
    record("beside nebula", figures)
