"""The mesh shares a host with bridges, routers and resolvers, and harms none of them."""

from tests.support.programs import evaluate, web
from tests.support.waiting import eventually

GUEST = """
ip netns add {0}; ip link add to-{0} type veth peer eth0 netns {0}
ip link set to-{0} master nm-bridge up
ip netns exec {0} sh -c 'ip address add 172.30.0.{1}/24 dev eth0; ip link set eth0 up'
"""
FORWARDING = "cd /proc/sys/net/ipv4/conf; cat nm-bridge/forwarding eth0/forwarding"


def test_an_instance_leaves_the_hosts_bridge_and_its_own_forwarding_alone(team, rack):
    (a,) = rack.mesh("a")
    a.sh("ip link add nm-bridge up type bridge; ip address add 172.30.0.1/24 dev nm-bridge")
    a.sh(GUEST.format("one", 2) + GUEST.format("two", 3))
    a.sh("sysctl -qw net.ipv4.conf.nm-bridge.forwarding=1")
    team.add_service("web", **web())
    team.wait_service("web")
    for address in ("172.30.0.1", "172.30.0.3"):
        a.sh(f"ip netns exec one ping -c1 -W5 {address}")
    assert a.sh(FORWARDING).split() == ["1", "1"]
    team.delete("nodeservices", "web")
    eventually(lambda: a.sh(FORWARDING).split() == ["1", "0"])


def test_an_instance_keeps_its_resolver_when_the_host_replaces_its_own(team, rack):
    (a,) = rack.mesh("a")
    team.add_service("web", **web())
    (instance,) = team.wait_service("web")["instances"]
    a.sh("echo nameserver 192.0.2.53 > /etc/new; mv /etc/new /etc/resolv.conf")
    assert evaluate(a, instance, "open('/etc/resolv.conf').read().split()[1]") == a.mesh_address


def test_a_peers_lan_does_not_capture_the_hosts_name_server(team, rack):
    a, b, _ = rack.mesh("abg")
    a.sh("rm -f /etc/resolv.conf; echo nameserver 172.31.0.2 > /etc/resolv.conf")
    team.edit_node("g", routes=["172.31.0.0/24"])
    eventually(lambda: "172.31.0.0/24" in b.sh("ip route"))
    team.settle()
    assert "172.31" not in a.sh("ip route")
