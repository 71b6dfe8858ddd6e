"""A mesh of real hosts with every feature on, and what is measured on it."""

import contextlib
import itertools
import random
import time
from statistics import mean, median

import psutil

from nodemesh.lab import router
from tests.benchmarks import clock, peers
from tests.benchmarks.bare import StatusFloor
from tests.benchmarks.figures import size
from tests.support.hosts import Machine
from tests.support.programs import on, web
from tests.support.quorum import CONTROL_PLANE, wait_quorum
from tests.support.waiting import eventually

IDLE_SECONDS = size(120, 2)
REST_SECONDS = size(3, 1)
PATIENCE = 600
# The hosts before this one have a part in the quorum, ingress or a service.
FIRST_PLAIN = 7

# Runs on the host, so that entering it is not timed. It asks `mended` fifty times a second.
_REPAIR = """
import subprocess, sys, time
damage, mended = sys.argv[1:]
subprocess.run(damage, shell=True, check=True); began = time.monotonic()
while subprocess.run(mended, shell=True, capture_output=True).returncode:
    assert time.monotonic() - began < 60; time.sleep(0.02)
print(time.monotonic() - began)
"""
_PEER = "$(wg show mesh0 peers | sort | head -1)"
_DAMAGES = {
    "firewall": ("nft flush ruleset", "nft list table inet nodemesh"),
    "interface": (
        "ip link delete mesh0",
        "ip route | grep mesh0 && [ $(wg show mesh0 peers | wc -l) -ge {peers} ]",
    ),
    "peer": (
        f"wg set mesh0 peer {_PEER} allowed-ips 10.9.9.9/32",
        "! wg show mesh0 allowed-ips | grep 10.9.9.9",
    ),
}

ports = itertools.count(1000)


def build(lab, team, rack, hosts):
    names = [f"node-{number}" for number in range(hosts)]
    router.Router(lab.site).create()
    rack.machines.append(Machine(lab.site, router.NAME))
    machines = rack.mesh(
        names,
        nodes=dict.fromkeys(names[:3], CONTROL_PLANE) | {names[3]: {"ingress": True}},
        timeout=PATIENCE,
        quorum={"initialPeers": names[:3]},
        bgp={
            "asn": 64512,
            "speakers": {"nodes": [names[3]]},
            "neighbors": [{"address": router.ADDRESS, "asn": router.ASN}],
        },
        mtlsPolicies={"callers": {"to": "api", "from": ["web"], "mode": "Strict"}},
    )
    wait_quorum(team, names[:3])
    site = {"hosts": ["web.example.test"], "tls": {"mode": "Internal"}}
    check = {"httpPath": "/health"}  # At the default interval; the tests' is shorter.
    team.add_service("web", **web(**on(*names[4:6]), ingress=site, healthCheck=check))
    team.add_service("api", **web(**on(names[6]), healthCheck=check))
    team.wait_service("web")
    team.wait_service("api")
    team.wait_node(names[3], "Converged", BGPReady="True", IngressReady="True")
    team.settle()
    return machines


def grow(team, rack, machines, more):
    """Add this many hosts at once, and return them."""
    total = len(machines) + more
    added = [rack.enrolled(f"node-{number}") for number in range(len(machines), total)]
    for machine in added:
        eventually(lambda machine=machine: "is connected to" in machine.agent_log())
    for machine in added:
        team.add_node(machine.name)
    team.wait_active(total, timeout=PATIENCE, Ready="True")
    return added


def against_floor(team, machines, bare):
    """Take turns, so that both sides meet the same noise."""
    statuses, changes, floors = StatusFloor(bare, team), [], []
    for _ in range(2 * clock.SAMPLES - 1):
        commands = peers.BareCommands(machines)
        time.sleep(REST_SECONDS)
        written = statuses.seconds()  # First, since thawed agents look into the commands' work.
        floors.append((commands.seconds(), written))
        time.sleep(REST_SECONDS)
        port = next(ports)
        changes.append(clock.until_watched(team, lambda port=port: team.open_port(port)))
        assert all(f"dport {port} " in machine.sh("nft list ruleset") for machine in machines)
    print(f"changes {changes}, floors {floors}")
    floor = median(map(sum, floors))
    return {
        "change_seconds": median(changes),
        "floor_seconds": floor,
        "floor_commands_seconds": median(commands for commands, _ in floors),
        "ratio_to_floor": median(changes) / floor,
    }


def _host_rss_mb(machine):
    """Of the agent, its daemons and their helpers. A page that they share counts for each."""
    total = 0
    for process in peers.processes_of(machine):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += clock.rss_mb(process.pid)
    return total


def at_rest(machines):
    time.sleep(REST_SECONDS)
    agents = [machine.agent.pid for machine in machines]
    shares = clock.idle_percent(agents, IDLE_SECONDS)
    print(f"idle {[round(share, 2) for share in shares]}")
    return {
        "agent_idle_cpu_percent": mean(shares),
        "busiest_agent_idle_cpu_percent": max(shares),
        "agent_rss_mb": max(map(clock.rss_mb, agents)),
        "host_rss_mb": median(map(_host_rss_mb, machines[FIRST_PLAIN:])),
    }


def repairs(machines):
    """The worst of several hosts, each at another moment of its agent's rounds."""
    plain = machines[FIRST_PLAIN:]
    victims = itertools.cycle(random.Random(1).sample(plain, len(plain)))

    def mend(commands):
        time.sleep(REST_SECONDS)
        filled = (command.format(peers=len(machines) - 1) for command in commands)
        return float(next(victims).python(_REPAIR, *filled).stdout)

    return {
        f"{name}_repair_seconds": max(mend(commands) for _ in range(clock.SAMPLES))
        for name, commands in _DAMAGES.items()
    }


def joins(team, rack, hosts):
    """From a Node's creation, for a host that has enrolled, until all see it and it sees all."""

    def join(name):
        machine, complete = rack.enrolled(name), clock.has_converged(hosts + 1)
        eventually(lambda: "is connected to" in machine.agent_log())
        time.sleep(REST_SECONDS)
        seconds = clock.until_watched(
            team, lambda: team.add_node(name), lambda c: clock.is_ready(c) and complete(c)
        )
        team.delete("nodes", name)
        machine.agent.stop()
        team.wait_active(hosts, timeout=PATIENCE)
        return seconds

    seconds = [join(f"late-{number}") for number in range(clock.SAMPLES)]
    return {"join_seconds": median(seconds), "slowest_join_seconds": max(seconds)}
