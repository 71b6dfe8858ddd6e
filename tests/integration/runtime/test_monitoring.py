"""The metrics and logs of a running operator, against the alert rules and the docs."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.support.metrics import scrape
from tests.support.project import DEPLOY, ROOT, run
from tests.support.team import CLUSTER
from tests.support.waiting import eventually


def test_metrics_follow_a_cluster_and_never_name_a_node(lab, team):
    def shows(**expected):
        values = {
            sample.name.removeprefix("nodemesh_cluster_")
            + sample.labels.get("phase", ""): sample.value
            for family in text_string_to_metric_families(scrape(lab))
            for sample in family.samples
            if (sample.labels.get("namespace"), sample.labels.get("cluster"))
            == (team.namespace, CLUSTER)
        }
        assert {name: values.get(name) for name in expected} == expected
        return True

    steady, flaky = team.simulated_mesh(["steady-host", "flaky-host"])
    eventually(lambda: shows(ready=1, nodesConverged=2, nodes_unreachable=0))
    team.take_offline(flaky)
    steady.failing = {"firewall": "words from a host"}
    team.open_port(22)
    eventually(lambda: shows(ready=0, nodesError=1, nodesPending=1, nodes_unreachable=1))
    team.edit_node("flaky-host", cluster=None)
    eventually(lambda: shows(leaves_owed=1))

    text = scrape(lab)
    assert not re.search("-host|words from", text)
    served = {name for name in re.findall(r"# TYPE (nodemesh_\w+)", text) if "_created" not in name}
    alerts, page = DEPLOY / "monitoring/alerts.yaml", ROOT / "docs/monitoring.md"
    assert set(re.findall(r"nodemesh_\w+", alerts.read_text())) <= served
    assert set(re.findall(r"`(nodemesh_\w+)`", page.read_text())) == served
    run("promtool", "check", "metrics", stdin=text)

    team.delete("nodeclusters", CLUSTER)
    eventually(lambda: shows(ready=None))


def test_each_log_line_is_json_and_names_its_object(lab, team):
    start = lab.operator.process.log.stat().st_size
    team.simulated_mesh("a")
    lines = [
        json.loads(line) for line in lab.operator.process.log.read_bytes()[start:].splitlines()
    ]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    assert f"{team.namespace}/a" in [line.get("object") for line in lines]
