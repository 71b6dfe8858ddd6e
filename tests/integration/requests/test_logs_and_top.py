"""What `logs`, `top` and the metrics make of simulated hosts' answers."""

import json
import subprocess
import sys
from datetime import UTC, datetime

from prometheus_client.parser import text_string_to_metric_families

from nodemesh.protocol import messages
from nodemesh.protocol.logs import EndedInstance
from nodemesh.protocol.usage import Usage
from tests.support.metrics import scrape
from tests.support.team import one_line_error
from tests.support.waiting import eventually

OLDER, OLD = "0" * 10, "1" * 10


def test_an_ended_instance_is_shown_when_asked_or_when_nothing_else_is_left(team):
    a, b = team.simulated_mesh("ab")
    team.add_service("web", command=["/bin/web"], placement={"nodes": ["a"]})
    (instance,) = (one["id"] for one in team.wait_service("web")["instances"])
    assert "has kept the output" in one_line_error(team.cli("logs", "web", "--previous"))
    assert "no run of a beforeRollout" in one_line_error(
        team.cli("logs", "web", "--before-rollout")
    )

    a.ended["web"] = (EndedInstance(OLDER, datetime(2026, 1, 1, tzinfo=UTC)),)
    b.ended["web"] = (EndedInstance(OLD, datetime(2026, 1, 2, tzinfo=UTC), "exit status 3"),)
    a.logs = {OLDER: "first\n", instance: "third\n"}
    b.logs = {OLD: "second\n"}
    assert team.cli("logs", "web").stdout == f"[a/{instance}] third\n"
    previous = team.cli("logs", "web", "-p")
    assert previous.stdout == f"[a/{OLDER}] first\n[b/{OLD}] second\n"
    assert "ended at 2026-01-02 00:00:00 UTC: exit status 3" in previous.stderr
    assert team.cli("logs", "web", "--instance", OLDER).stdout == f"[a/{OLDER}] first\n"

    flags = ["--kubeconfig", team.kube.kubeconfig, "-n", team.namespace]
    command = ["timeout", "60", sys.executable, "-m", "nodemesh", "logs", "web", "-f", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
        assert following.stdout.readline() == f"[a/{instance}] third\n"
        a.answering.clear()
        team.edit_service("web", replicas=0)
        a.logs[instance] += "last words\n"
        a.answering.set()
        assert following.stdout.readline() == f"[a/{instance}] last words\n"
        following.terminate()

    team.wait("nodeservices", "web", replicas=0)
    assert team.cli("logs", "web").stdout == f"[b/{OLD}] second\n"


def test_only_hosts_that_run_something_are_measured_and_a_lost_one_has_no_figures(lab, team):
    def samples():
        return {
            sample.name.removeprefix("nodemesh_workload_"): (sample.labels, sample.value)
            for family in text_string_to_metric_families(scrape(lab))
            for sample in family.samples
            if sample.labels.get("namespace") == team.namespace and "service" in sample.labels
        }

    busy, idle = team.simulated_mesh("ab")
    team.add_service("web", command=["/bin/web"], placement={"nodes": ["a"]})
    (instance,) = (one["id"] for one in team.wait_service("web")["instances"])
    usage = Usage(1_500_000, 2**25, 3, memory_limit=2**27, out_of_memory_kills=2)
    busy.usage = {instance: usage, OLD: usage}  # The plan knows nothing of the second.

    rows = [line.split() for line in team.cli("top").stdout.splitlines()]
    assert rows[1:3] == [["web", instance, "a", "0m", "32Mi/128Mi", "(25%)", "3", "0", "2"], []]
    assert rows[4:] == [["a", "0m", "32Mi"], ["b", "0m", "0Ki"]]
    assert json.loads(team.cli("top", "--node=b", "-ojson").stdout)["workloads"] == []
    assert "has no service wbe" in one_line_error(team.cli("top", "--service=wbe"))

    labels = {"service": "web", "instance_id": instance, "node": "a", "kind": "instance"}
    values = {"cpu_seconds_total": 1.5, "memory_bytes": 2**25, "memory_limit_bytes": 2**27}
    values |= {"processes": 3, "restarts_total": 0, "out_of_memory_kills_total": 2}
    labels["namespace"] = team.namespace
    assert eventually(samples) == {name: (labels, value) for name, value in values.items()}
    assert idle.commands(messages.Measure) == []

    busy.disconnect()
    eventually(lambda: samples() == {})
    assert "not measured: the agent of a is not connected" in team.cli("top").stdout
