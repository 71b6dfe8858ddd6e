"""Identity over the years: clones, reinstalls, key rotation and wrong clocks."""

import shutil
import signal
import sys

import pytest

from nodemesh.lab import tools
from nodemesh.lab.host import TOKEN_FILE
from nodemesh.lab.site import GATEWAY_URL
from tests.support.hosts import PingStream, in_contact
from tests.support.team import one_line_error
from tests.support.waiting import eventually, throughout

CHAT = """
import socket, sys, time
client = socket.create_connection((sys.argv[1], 7000), timeout=60)
for _ in range(3000):
    client.send(b"."); client.recv(1); print("heard", flush=True); time.sleep(0.05)
"""


def test_a_cloned_disk_is_refused_and_the_original_keeps_its_tunnel(team, rack):
    a, b = rack.mesh("ab")
    clone, versions = rack.bare("clone"), len(team.history())
    shutil.copytree(b.state, clone.state, dirs_exist_ok=True)
    with PingStream(a, b.mesh_address) as stream:
        clone.start_agent()
        eventually(lambda: "this host is a copy of b" in clone.agent_log())
        assert len(team.history()) == versions
        b.restart_agent()
    assert stream.lost == []
    assert "mesh0" not in clone.interfaces()

    # It does not take over while the original is away, even after a restart.
    b.agent.stop()
    clone.agent.stop()
    clone.start_agent()
    eventually(lambda: clone.agent_log().count("this host is a copy of b") == 2)
    assert "mesh0" not in clone.interfaces()
    b.start_agent()

    clone.give_token(team.token("clone").reveal())
    team.add_node("clone")
    clone.mesh_address = team.wait_node("clone", "Converged")["address"]
    in_contact(a, b, clone)


def test_a_host_that_enrolls_in_another_namespace_under_its_name_drops_its_mesh(team, teams, rack):
    (a,) = rack.mesh("a")
    a.give_token(teams().token("a").reveal())
    a.restart_agent()
    eventually(lambda: "mesh0" not in a.interfaces())
    assert not (a.state / "state.json").exists()


def test_a_reinstalled_host_takes_its_old_name_and_address(team, rack):
    a, b = rack.mesh("ab")
    old = team.node("b")
    b.power_off()
    for folder in (b.state, b.etc):
        shutil.rmtree(folder)
        folder.mkdir()
    b.give_token(team.token("b").reveal())
    b.reboot()
    eventually(lambda: team.node("b")["publicKey"] != old["publicKey"])
    team.wait_active(2)
    assert team.node("b")["address"] == old["address"]
    in_contact(a, b)


@pytest.mark.kernel
def test_keys_rotate_under_traffic_but_not_while_a_live_peer_cannot_be_told(team, rack):
    a, b, c = rack.mesh(firewall={"defaultAction": "Allow"})
    b.serve(7000)
    chat = a.spawn(sys.executable, "-IS", "-c", CHAT, b.mesh_address)
    eventually(chat.log.read_text)

    def keys():
        return {name: team.node(name)["publicKey"] for name in "ab"}

    first = keys()
    c.agent.stop()
    team.kubectl("annotate", "meshnode/a", "nodemesh.io/rotate-key-requested-at=now")
    team.wait("nodes", "a", KeyRotationPending="True")
    assert "c is not connected" in team.condition("nodes", "a", "KeyRotationPending")["message"]
    throughout(lambda: keys() == first, 2)
    c.power_off()
    eventually(lambda: keys()["a"] != first["a"])
    assert keys()["b"] == first["b"]

    team.edit_cluster(network={"keyRotation": "8s"})
    eventually(lambda: len({v["status"].get("publicKey") for v in team.history("b")} - {None}) >= 3)
    team.edit_cluster(network={"keyRotation": None})
    heard = len(chat.log.read_text())
    eventually(lambda: len(chat.log.read_text()) > heard)
    assert chat.pid, chat.log.read_text()[-300:]
    chat.stop(signal.SIGKILL)

    c.reboot()
    team.wait_active(3)
    in_contact(a, b, c)
    assert c.peers() == set(keys().values())


def test_a_rotation_asked_of_an_offline_host_happens_at_its_return(team, rack):
    (a,) = rack.mesh("a")
    first = team.node("a")["publicKey"]
    a.agent.stop()
    team.kubectl("annotate", "meshnode/a", "nodemesh.io/rotate-key-requested-at=now")
    team.wait("nodes", "a", Reachable="False", publicKey=first)
    a.start_agent()
    eventually(lambda: team.node("a")["publicKey"] != first)
    team.settle()
    eventually(lambda: a.sh("wg show mesh0 public-key").strip() == team.node("a")["publicKey"])


def test_a_clock_that_is_minutes_off_enrolls_and_one_further_off_is_told(team, rack, tmp_path):
    tools.unpack(["libfaketime"], tmp_path)
    (library,) = tmp_path.rglob("libfaketime.so.1")
    a = rack.bare("a")
    a.give_token(team.token("a").reveal())

    def agent(offset):
        clock = [
            "env",
            f"LD_PRELOAD={library}",
            f"FAKETIME={offset}",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
        ]
        return [
            *clock,
            sys.executable,
            "-m",
            "nodemesh",
            "agent",
            "run",
            "--gateway",
            GATEWAY_URL,
            "--token-file",
            TOKEN_FILE,
        ]

    for offset in ("-2d", "+2y"):
        assert "check the clock" in one_line_error(a.run(*agent(offset), check=False))
    running = a.spawn(*agent("-20m"))
    eventually(lambda: "is connected to" in running.log.read_text())


def test_a_range_that_a_container_bridge_uses_is_refused(team, rack):
    a = rack.enrolled("a")
    a.sh("ip link add docker0 up type bridge; ip address add 10.210.0.1/16 dev docker0")
    team.add_cluster()
    team.add_node("a")
    assert "route to 10.210.0.0/16 on docker0" in team.wait_node("a", "Error")["error"]
    assert (a.tables(), a.interfaces()) == ([], {"lo", "eth0", "docker0"})
