"""Hosts that run ufw, Docker's rules or an nftables table of their own."""

import re

from tests.support import firewalls
from tests.support.firewalls import ALLOWED, check_opened_for_the_mesh_alone, follow_remedy
from tests.support.hosts import in_contact
from tests.support.programs import on, open_to_nodes, web
from tests.support.waiting import eventually

REJECTING = """table inet theirs {
chain input {
    type filter hook input priority 10
    ct state vmap { established : accept, related : accept, invalid : drop }
    iifname lo accept
    tcp dport { 22, 443 } accept
    reject with icmpx type admin-prohibited
}
}
"""


def saved(machine):
    lines = machine.sh("iptables-save -t filter; ip6tables-save -t filter").splitlines()
    return [re.sub(r" \[\d+:\d+\]", "", line) for line in lines if not line.startswith("#")]


def test_a_blocking_firewall_is_named_and_left_alone_and_the_remedy_works(team, rack):
    a, b = rack.enrolled("a"), rack.enrolled("b")
    firewalls.install(a)
    a.sh("ufw --force enable; ufw allow 22/tcp")
    b.run("nft", "-f-", stdin=REJECTING)
    before = saved(a), b.sh("nft list table inet theirs")
    team.add_cluster()
    team.add_node("a")
    team.add_node("b")

    errors = [team.wait_node(name, "Error", Ready="False")["error"] for name in "ab"]
    assert "the iptables table filter (ufw) blocks UDP port 51820, input from mesh0" in errors[0]
    assert "the nftables table inet theirs blocks UDP port 51820, input from mesh0" in errors[1]
    assert all("--allow host-firewall" in error for error in errors)
    assert (saved(a), b.sh("nft list table inet theirs")) == before

    for machine, error in zip((a, b), errors, strict=True):
        follow_remedy(team, machine, error)
    team.wait_active(2)

    a.sh("ufw delete allow 51820/udp")
    assert "(ufw) blocks UDP port 51820 in" in team.wait_node("a", "Error")["error"]


def test_with_leave_the_mesh_is_let_through_repaired_and_closed_again(team, rack):
    a, b = rack.bare("a"), rack.bare("b")
    firewalls.install(a)
    a.sh("ufw --force enable")
    firewalls.start_docker(a)
    b.run("nft", "-f-", stdin=REJECTING)
    before = saved(a), b.sh("nft list table inet theirs")
    team.add_cluster(firewall=open_to_nodes("web"))
    for machine in (a, b):
        machine.give_token(team.token(machine.name).reveal())
        machine.start_agent(ALLOWED)
        team.add_node(machine.name)
    served = check_opened_for_the_mesh_alone(team, a, b)

    opened = sorted(saved(a))
    a.sh("iptables-save | grep -v 'nodemesh: forwarding' | iptables-restore")
    b.run("nft", "-f-", stdin=f"delete table inet theirs\n{REJECTING}")
    eventually(lambda: sorted(saved(a)) == opened)
    eventually(lambda: b.sh("nft list table inet theirs").count("nodemesh: ") == 2)
    eventually(served)
    in_contact(a, b)

    team.delete("nodeclusters", "mesh")
    eventually(lambda: (saved(a), b.sh("nft list table inet theirs")) == before)


def test_dockers_rules_matter_only_to_a_host_that_forwards(team, rack):
    a = rack.enrolled("a")
    firewalls.install(a, "legacy")
    firewalls.start_docker(a)
    before = saved(a)
    team.add_cluster(firewall=open_to_nodes("web"))
    team.add_node("a")
    b = rack.join("b")
    team.wait_active(2)

    team.add_service("web", **web(), **on("a"))
    error = team.wait_node("a", "Error")["error"]
    assert "the iptables-legacy table filter (Docker) blocks forwarding from mesh0" in error
    assert saved(a) == before

    a.restart_agent(allow=ALLOWED)
    (instance,) = team.wait_service("web")["instances"]
    eventually(lambda: b.fetch(f"http://{instance['address']}:8080") == "a hello")
    forward = [line for line in saved(a) if line.startswith("-A FORWARD")]
    assert forward[0] == "-A FORWARD -j DOCKER-USER"
