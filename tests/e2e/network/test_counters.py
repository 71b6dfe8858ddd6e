"""The real ruleset against `doctor`'s explanation of it, and its counters and record of drops."""

import json
import random
import sys
from collections import Counter

from nodemesh.protocol import codec
from nodemesh.protocol.diagnosis import MAX_DROPS
from tests.support import firewalld
from tests.support.doctor import PORTS, Planned, random_spec

# For each line, it writes a firewall and sends packets into it by the given interfaces. A chain
# right behind the firewall notes what passed, and drops it. Its argument is the folder of nft.
_SEND_THROUGH = r"""
import asyncio, json, os, socket, struct, subprocess, sys
from nodemesh.agent.features.firewall import counters
from nodemesh.agent.features.firewall.step import Firewall
from nodemesh.errors import NodemeshError
from nodemesh.protocol import codec
from nodemesh.protocol.mesh import Assignment, Mesh
os.environ["PATH"] = sys.argv[1] + ":" + os.environ["PATH"]
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # So packets arrive in order.
BEHIND = '''table ip behind; delete table ip behind; table ip behind {
set passed { typeof ip id; size 65535; flags dynamic; }
chain in { type filter hook prerouting priority -149; iif != eth0 add @passed { ip id } drop; }
}'''
def run(*command, text=""):
    return subprocess.run(command, input=text, text=True, check=True, stdout=-1).stdout
def checksum(data):
    return struct.pack("!H", 0xFFFF - sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF)
def frame(number, source, target, protocol, port):
    ends = socket.inet_aton(source) + socket.inet_aton(target)
    kind = {"tcp": 6, "udp": 17}[protocol]
    body = struct.pack("!HHHH", 40000, port, 8, 0)
    if protocol == "tcp":
        body = struct.pack("!HH8xBBH", 40000, port, 0x50, 2, 1024)
        body += checksum(ends + struct.pack("!HH", 6, 20) + body) + bytes(2)
    head = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(body), number, 0, 64, kind)
    ethernet = bytes.fromhex("020000000001 020000000002 0800")
    return ethernet + head + checksum(head + ends) + ends + body
def add_link(name, route):
    if not os.path.exists(f"/sys/class/net/{name}"):
        run("ip", "-batch", "-", text=f'''
link add {name} address 02:00:00:00:00:01 type veth peer x{name}
link set {name} addrgenmode none
link set x{name} addrgenmode none
link set {name} up
link set x{name} up
route add {route} dev {name}''')
async def main():
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    for line in sys.stdin:
        mesh, packets = json.loads(line)
        wanted = Assignment("n0", codec.from_document(mesh, Mesh))
        links = {str(i.address): f"nmi-{key}" for key, i in wanted.contained.items()}
        for route, name in {**links, "10.0.0.0/8": "mesh0"}.items():
            add_link(name, route)
        await (firewall := Firewall()).apply(wanted)
        run("nft", "-f-", text=BEHIND)
        for number, packet in enumerate(packets):
            wire.sendto(frame(number, *packet), ("x" + links.get(packet[0], "mesh0"), 0))
        passed = json.loads(run("nft", "-j", "list set ip behind passed"))["nftables"][1]["set"]
        try:
            found = codec.to_document(await counters.read(wanted))
        except NodemeshError as error:
            found = {"error": str(error)}
        drift = (await firewall.observe(wanted)).differences
        print(json.dumps({"passed": passed.get("elem", []), "drift": drift, **found}))
asyncio.run(main())
"""
# An nft that has the kernel refuse each transaction with a certain statement, after all the rest.
_LACKING = """#!/bin/sh
[ "$*" = "-j -f -" ] || exec /usr/sbin/nft "$@"
sed '/{"%s":/s/]}$/,{"delete":{"table":{"family":"ip","name":"absent"}}}]}/' | /usr/sbin/nft "$@"
"""


def send_through(machine, cases, nft_folder="/usr/sbin"):
    lines = (
        json.dumps([codec.to_document(planned.directory.mesh), packets])
        for planned, packets in cases
    )
    done = machine.run(sys.executable, "-c", _SEND_THROUGH, nft_folder, stdin="\n".join(lines))
    return [json.loads(line) for line in done.stdout.splitlines()]


def rulings_of_n0(planned):
    """By packet, for all that arrive at n0 for it to judge."""
    own = planned.directory.node("n0").address
    return {
        (str(caller.address), str(target.address), *port): ruling
        for port in PORTS
        for (caller, target), ruling in planned.rulings(*port).items()
        if ruling.node == "n0" and caller.address not in (own, target.address)
    }


def test_the_kernel_passes_and_counts_exactly_what_doctor_says_that_the_rules_allow(rack):
    clusters = [Planned(random_spec(random.Random(seed))) for seed in range(20)]
    expected = [rulings_of_n0(planned) for planned in clusters]
    cases = [(planned, [*rulings]) for planned, rulings in zip(clusters, expected, strict=True)]
    for rulings, seen in zip(expected, send_through(rack.bare("a"), cases), strict=True):
        packets = [*rulings]
        assert {packets[n] for n in seen["passed"]} == {p for p in packets if rulings[p].allowed}
        counted = {c["rule"]: c["packets"] for c in seen["counters"] if c["packets"]}
        named = Counter(r.reason.removesuffix(" allows") for r in rulings.values() if r.allowed)
        assert named.items() <= counted.items()
        assert sum(counted.values()) == len(packets)
        drops = seen.get("drops", [])
        dropped = {(d["source"], d["destination"], d["protocol"], d["port"]) for d in drops}
        denied = {packet for packet in packets if not rulings[packet].allowed}
        assert dropped <= denied
        assert len(dropped) == min(len(denied), MAX_DROPS)
        assert seen["drift"] == []


def test_a_flood_is_all_dropped_and_counted_but_only_partly_recorded(rack):
    machine, planned = rack.bare("a"), Planned({})
    source, target = (planned.directory.instances(name)[n] for name, n in (("web", 1), ("db", 0)))
    flood = [(str(source.address), str(target.address), "udp", 1000 + n) for n in range(5000)]
    for nft in ("/usr/sbin", firewalld.install_nft(machine)):
        (seen,) = send_through(machine, [(planned, flood)], nft)
        assert (seen["passed"], seen["drift"]) == ([], [])
        assert {c["rule"]: c["packets"] for c in seen["counters"]}["not allowed"] == len(flood)
        assert len(seen["drops"]) == MAX_DROPS
        assert MAX_DROPS + seen.get("earlierDrops", 0) <= 1024
        names = {(drop["sourceName"], drop["destinationName"]) for drop in seen["drops"]}
        assert names == {("web on n1", "db on n0")}
        assert f"{source.address} . {target.address} . 1000" in machine.sh("nft list ruleset")


def test_a_kernel_that_cannot_count_filters_all_the_same(rack):
    machine, planned = rack.bare("a"), Planned(random_spec(random.Random(1)))
    rulings = rulings_of_n0(planned)
    allowed = {number for number, ruling in enumerate(rulings.values()) if ruling.allowed}
    assert 0 < len(allowed) < len(rulings)
    for statement in ("limit", "counter"):
        machine.run("install", "-D", "/dev/stdin", "/run/lacking/nft", stdin=_LACKING % statement)
        (seen,) = send_through(machine, [(planned, [*rulings])], "/run/lacking")
        assert (set(seen["passed"]), seen["drift"]) == (allowed, [])
        assert "the kernel lacks nft_limit" in seen["error"]
