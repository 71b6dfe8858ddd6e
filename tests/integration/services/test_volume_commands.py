"""`nodemesh volume` where no host's disk is needed: rights, mistakes and older agents."""

import os
import pty
import subprocess
import sys

from msgspec.structs import replace

from nodemesh.protocol import messages
from tests.support.team import nodemesh, one_line_error
from tests.support.waiting import eventually


def on_a_terminal(team, *arguments, typed):
    ours, theirs = pty.openpty()
    os.write(ours, f"{typed}\n".encode())
    kube = ["--kubeconfig", team.kube.kubeconfig, "-n", team.namespace]
    command = [sys.executable, "-m", "nodemesh", "volume", *arguments, *kube]
    try:
        return subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120)
    finally:
        os.close(ours)
        os.close(theirs)


def test_mistakes_delete_nothing_and_a_lost_node_can_be_forgotten(teams, gateway_url, tmp_path):
    team, other = teams(), teams()
    (agent,) = team.simulated_mesh("a")
    report = agent.report
    agent.report = lambda: replace(report(), volumes={"db": ("data",)})
    agent.restart()
    team.add_service("db", command=["/bin/db"], volumes=[{"name": "data", "mountPath": "/data"}])
    eventually(lambda: team.get("nodeservices", "db")["status"]["volumes"])
    (file := tmp_path / "data.tar").write_text("the last backup")

    def refused(*arguments):
        return one_line_error(team.cli("volume", *arguments))

    assert "SERVICE/NAME" in refused("delete", "data", "--yes")
    assert "there is no volume db/dta" in refused("export", "db/dta", tmp_path / "new.tar")
    assert "pass --overwrite" in refused("export", "db/data", file)
    assert "it has data" in refused("import", "db/dta", file, "--node", "a")
    assert "too old for volumes" in refused("delete", "db/data", "--yes")
    assert agent.commands(messages.DeleteVolume, messages.OpenStream) == []
    assert other.cli("volume", "list", "-o", "json").stdout.strip() == "[]"

    team.take_offline(agent)
    assert team.cli("volume", "list").stdout.split()[4:] == ["db/data", "a", "-", "NodeOffline"]
    assert "pass --forget" in refused("delete", "db/data", "--yes")
    unattended = ["volume", "delete", "db/data", "--forget", "-n", team.namespace]
    done = nodemesh(*unattended, "--kubeconfig", team.kube.kubeconfig, stdin="db/data\n")
    assert "pass --yes" in one_line_error(done)
    done = on_a_terminal(team, "delete", "db/data", "--forget", typed="yes")
    assert (done.returncode, "nothing was deleted" in done.stderr) == (1, True)

    done = on_a_terminal(team, "delete", "db/data", "--forget", typed="db/data")
    assert done.stdout.strip() == "forgot the volume db/data on a", done.stderr
    assert "would next start with an empty volume" in done.stderr
    eventually(lambda: team.events("db", "VolumeDeleted"))
    assert team.cli("volume", "list", "-o", "json").stdout.strip() == "[]"
