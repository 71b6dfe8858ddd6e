"""`status` and `reconcile`, the kubectl plugin, and what every command says to bad input."""

import json
import os
import subprocess
import sys

import yaml

from nodemesh.lab import tools
from tests.support.accounts import kubeconfig_of
from tests.support.team import nodemesh, one_line_error
from tests.support.waiting import eventually


def test_status_puts_problems_first_and_reconcile_waits_for_the_outcome(team, tmp_path):
    a, b, c = team.simulated_mesh()
    done = team.cli("reconcile")
    assert (done.returncode, done.stdout.splitlines()[-1][:5]) == (0, "[3/3]")
    assert [agent.revisions for agent in (a, b, c)] == [[a.holds.revision]] * 3

    command = [sys.executable, "-m", "nodemesh", "status", "--watch", "-n", team.namespace]
    log = tmp_path / "watch"
    with log.open("w") as out:
        watch = subprocess.Popen([*command, "--kubeconfig", team.kube.kubeconfig], stdout=out)
    try:
        eventually(lambda: "mesh: Active" in log.read_text())
        c.failing["firewall"] = "the disk is \x1b[31mfull"
        assert "not ready: c; see `nodemesh doctor c`" in one_line_error(team.cli("reconcile"))
        eventually(lambda: "mesh: Degraded" in log.read_text())
    finally:
        watch.terminate()
        watch.wait()
    assert "\x1b" not in log.read_text()

    lines = team.cli("status").stdout.splitlines()
    assert lines[2] == "PROBLEMS"
    assert lines[3].startswith("Node c: ApplyFailed: firewall: the disk is")
    assert [line.split()[0] for line in lines[-3:]] == ["c", "a", "b"]
    assert yaml.safe_load(team.cli("status", "-oyaml").stdout)["problems"][0]["names"] == ["c"]

    c.failing.clear()
    assert team.cli("reconcile", "--node", "c").returncode == 0
    assert team.node("c")["phase"] == "Converged"


def test_it_runs_and_completes_as_a_kubectl_plugin(team):
    team.add_cluster()

    def kubectl(*arguments):
        variables = os.environ | {"PATH": tools.search_path(), "KUBECONFIG": team.kube.kubeconfig}
        command = [tools.path("kubectl"), *arguments]
        return subprocess.run(command, env=variables, capture_output=True, text=True).stdout

    shown = json.loads(kubectl("nodemesh", "-n", team.namespace, "status", "-o", "json"))
    assert shown["cluster"]["name"] == "mesh"
    assert kubectl("__complete", "nodemesh", "do").split()[0] == "doctor"
    assert kubectl("__complete", "nodemesh", "doctor", "--fr").split()[0] == "--from"


def test_bad_input_gives_one_line_with_the_remedy(team, tmp_path):
    powerless = kubeconfig_of(team, None, tmp_path)
    assert "set KUBECONFIG" in one_line_error(nodemesh("graph", "--kubeconfig", tmp_path / "no"))
    refused = one_line_error(nodemesh("status", "--kubeconfig", powerless))
    assert "forbidden" in refused
    assert "ask for the role" in refused

    assert "pass another --namespace" in one_line_error(team.cli("status"))
    team.add_cluster("one")
    team.add_cluster("two")
    assert "name one of one, two" in one_line_error(team.cli("graph"))
    assert "there is no NodeCluster" in one_line_error(team.cli("reconcile", "three"))
    assert "there is no Node" in one_line_error(team.cli("doctor", "No/Such"))
    assert "go together" in one_line_error(team.cli("doctor", "--from", "a"))
