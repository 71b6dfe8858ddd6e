"""`nodemesh agent install` and `uninstall`, on lab hosts with a real systemd."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import nodemesh
from nodemesh.agent.install.systemd import TOKEN_FILE, UNIT, UNIT_FILE
from nodemesh.lab.site import GATEWAY_URL, ROUTER
from tests.support import systemd
from tests.support.hosts import PingStream, in_contact
from tests.support.team import one_line_error
from tests.support.waiting import eventually

AGENT = [sys.executable, "-m", "nodemesh", "agent"]


@pytest.fixture
def host(rack):
    machine = rack.bare("b")
    with systemd.running(machine):
        yield machine


def install(host, *options, token=None, gateway=GATEWAY_URL, check=True):
    options += ("--token-file", "/dev/stdin") if token else ()
    command = [*AGENT, "install", "--gateway", gateway, *options]
    return host.run(*command, stdin=token and token.reveal(), check=check)


def service(host, field):
    return host.run("systemctl", "show", "--value", "-p", field, UNIT).stdout.strip()


def next_release(folder, host):
    """Give the service this code under the next version number."""
    shutil.copytree(Path(nodemesh.__file__).parent, folder / "nodemesh", symlinks=True)
    with (folder / "nodemesh/__init__.py").open("a") as file:
        file.write('__version__ = "99.0.0"\n')
    host.sh(f"sed -i -e 's/ -I / /' -e '/^Type=/a Environment=PYTHONPATH={folder}' {UNIT_FILE}")


def test_the_service_joins_upgrades_and_leaves(team, rack, host, tmp_path):
    (a,) = rack.mesh("a")
    install(host, "--allow", "services", "--allow", "host-firewall", token=team.token("b"))
    team.add_node("b")
    host.mesh_address = team.wait_node("b", "Converged")["address"]
    in_contact(a, host)
    host.run("test", "-e", UNIT_FILE.parent / "multi-user.target.wants" / UNIT)
    assert "--allow=host-firewall --allow=services" in service(host, "ExecStart")
    assert host.sh("stat -c %a /etc/nodemesh/token") == "600\n"
    verified = host.run("systemd-analyze", "verify", UNIT_FILE)
    assert verified.stdout + verified.stderr == ""

    with PingStream(a, host.mesh_address) as stream:
        # A slip of the finger must not cost a host its gateway.
        refused = install(host, gateway=f"https://{ROUTER}:8443", check=False)
        assert "--gateway-name" in one_line_error(refused)
        assert service(host, "ActiveState") == "active"
        assert "--allow=services" in service(host, "ExecStart")

        install(host)
        assert "--allow" not in service(host, "ExecStart")

        next_release(tmp_path, host)
        host.sh(f"systemctl daemon-reload; systemctl kill --kill-who=main -s KILL {UNIT}")
        eventually(lambda: team.node("b")["agent"]["version"] == "99.0.0")
        team.open_port(22)
        team.wait_active(2)
    assert stream.lost == []

    for _ in range(2):
        assert "the table inet nodemesh is gone" in host.run(*AGENT, "uninstall").stdout
    assert (host.interfaces(), host.tables()) == ({"lo", "eth0"}, [])
    assert [*host.state.iterdir(), *host.etc.iterdir()] == []
    assert host.sh("find /etc/systemd -name 'nodemesh*'") == ""
    host.sh("test ! -e /run/nodemesh")
    assert service(host, "ActiveState") == "inactive"


def test_a_refused_host_gets_no_service_unless_it_is_told_to_keep_trying(team, host):
    token = team.token("b")
    wrong = replace(token, secret="0" * 48)
    assert "unknown or was revoked" in one_line_error(install(host, token=wrong, check=False))
    assert "--token-file" in one_line_error(install(host, check=False))
    assert host.sh("find /etc/systemd /etc/nodemesh -name 'nodemesh-*' -o -name token") == ""

    install(host, "--no-check", token=wrong)
    eventually(lambda: service(host, "SubState") == "auto-restart")
    host.give_token(token.reveal())
    team.add_node("b")
    team.wait_node("b", "Unassigned", Reachable="True")


def test_a_host_without_systemd_is_told_what_to_run(team, rack):
    refused = install(rack.bare("b"), token=team.token("b"), check=False)
    assert "nodemesh agent run" in one_line_error(refused)


def test_the_agent_runs_on_a_python_that_was_built_against_an_old_glibc(team, rack):
    code = "import os; del os.memfd_create, os.pidfd_open; import nodemesh.cli.main as m; m.main()"
    host = rack.bare("a")
    host.give_token(team.token("a").reveal())
    options = ["--gateway", GATEWAY_URL, "--token-file", TOKEN_FILE]
    host.spawn(sys.executable, "-c", code, "agent", "run", *options)
    team.add_cluster()
    team.add_node("a")
    team.wait_active(1)
