"""`doctor` and `graph` against faults that are made for real."""

import json
import re
import sys

import yaml

from nodemesh.lab import processes
from tests.support.doctor import doctor, failures
from tests.support.hosts import in_contact
from tests.support.waiting import eventually


def at_the_console(machine):
    command = [sys.executable, "-m", "nodemesh", "doctor", machine.name, "-ojson"]
    return failures(machine.run(*command, check=False))


def on_the_wire(lab, rules):
    """A box between the hosts, of which none of them can know."""
    chain = f"chain wire {{ type filter hook forward priority 0; {rules} }}"
    script = f"table bridge wire\ndelete table bridge wire\ntable bridge wire {{\n{chain}\n}}\n"
    processes.run([*lab.site.init.enter("net"), "nft", "-f-"], script)


def test_a_missing_rule_a_closed_port_and_a_foreign_firewall(team, rack):
    a, b = rack.mesh("ab")
    in_contact(a, b)
    assert doctor(team, "a") == {}
    trace = ("--from", "a", "--to", "b", "--port", 7000)

    found = doctor(team, *trace)
    assert "no rule allows TCP port 7000 from a to b" in found["b rule"]
    rule = yaml.safe_load(found["b rule"].partition("spec.firewall.rules: ")[2])
    team.edit_cluster(firewall={"rules": [rule]})
    team.settle()
    found = doctor(team, *trace)
    assert list(found) == ["a connect"]
    assert "nothing listens there" in found["a connect"]

    b.serve(7000)
    chain = "chain in { type filter hook input priority 0; tcp dport 7000 drop; }"
    b.run("nft", "-f-", stdin=f"table inet theirs {{\n{chain}\n}}\n")
    assert (
        "the nftables table inet theirs blocks TCP port 7000" in doctor(team, *trace)["b firewall"]
    )

    b.sh("nft delete table inet theirs")
    done = team.cli("doctor", *trace)
    assert done.returncode == 0
    assert "rule allow-7000 allows TCP port 7000 from a to b" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_narrow_path_and_blocked_udp(lab, team, rack):
    a, b = rack.mesh("ab")
    in_contact(a, b)
    try:
        on_the_wire(lab, "ip length gt 1400 drop;")
        said = team.cli("doctor", "a").stdout
        assert "the path to b is narrow: it loses packets of 1420 bytes" in said
        mtu = int(re.search(r"set spec.network.mtu to (\d+)", said)[1])
        assert 1400 - 80 <= mtu <= 1400 - 60
        team.edit_cluster(network={"mtu": mtu})
        team.settle()
        assert f"packets of {mtu} bytes get through" in team.cli("doctor", "a").stdout

        on_the_wire(lab, "udp dport 51820 drop;")
        found = doctor(team, "a")
        assert "UDP port 51820 seems blocked" in found["a links"]
        assert found.keys() <= {"a links", "a status"}
    finally:
        on_the_wire(lab, "")


def test_a_stopped_agent_and_a_cut_cable(team, rack):
    a, b, c = rack.mesh()
    in_contact(a, b, c)
    assert "6 of 6 directions are direct" in team.cli("graph").stdout
    assert at_the_console(c) == {}

    c.agent.stop()
    assert "so its agent is stopped" in doctor(team, "c")["c agent"]
    assert list(at_the_console(c)) == ["c agent"]

    c.start_agent()
    eventually(lambda: c.agent_log().count("is connected to") > 1)
    c.cut()
    assert "it is off, or cut off" in doctor(team, "c")["c agent"]
    assert "eth0 has no carrier" in at_the_console(c)["c uplink"]
    drawn = team.cli("graph").stdout
    assert re.search(r"1 a +\.  o  X .*\n.*2 b +o  \.  X .*\n.*3 c +\?  \?  \. ", drawn), drawn


def test_a_host_that_has_not_heard_of_a_peer_shows_that_link_as_down(team, rack):
    a, _ = rack.mesh("ab")
    a.hide("nft")
    rack.enrolled("c")
    team.add_node("c")
    team.wait_node("a", "Error")

    def down():
        return json.loads(team.cli("graph", "-ojson").stdout)[0].get("links", {}).get("down", [])

    eventually(lambda: "c" in down())


def test_a_relayed_link_is_shown_with_its_relay(team, rack):
    a, _, c = rack.mesh(nodes={"b": {"relay": True}})
    for near, far in ((a, c), (c, a)):
        chain = f"chain in {{ type filter hook input priority 0; ip saddr {far.address} drop; }}"
        near.run("nft", "-f-", stdin=f"table inet cut {{\n{chain}\n}}\n")

    def relayed():
        links = [node["links"] for node in json.loads(team.cli("graph", "-ojson").stdout)]
        return [link.get("relayed") for link in links] == [{"c": "b"}, None, {"a": "b"}]

    eventually(relayed)
    assert "c by way of b" in team.cli("doctor", "a").stdout
