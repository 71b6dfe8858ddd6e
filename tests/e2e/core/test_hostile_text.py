"""Whatever a manifest may say, it stays text on the host."""

import json

from tests.support.programs import on, web

HOSTILE = '"; flush ruleset; } $(touch /run/owned) {env.HOME} \\ \x1b[2J\n'


def test_odd_names_labels_and_paths_break_nothing(team, rack):
    classes = {"odd": {"labels": {HOSTILE[:20]: HOSTILE}}}
    rule = {"name": "drop", "from": {"matchLabels": {HOSTILE[:20]: HOSTILE}}, "to": {"all": True}}
    nodes = {"accept.1": {"nodeClass": "odd", "ingress": True}}
    machine = rack.enrolled("accept.1")
    team.add_cluster(nodeClasses=classes, firewall={"rules": [rule]})
    team.add_node("accept.1", **nodes["accept.1"])
    check = {"httpPath": "/{env.HOME}?$(x)%0d%0a\"'"}
    spec = web(greeting=HOSTILE, **on("accept.1"), healthCheck=check, ingress={"hosts": ["0.1"]})
    team.add_service("0", **spec)
    team.wait_service("0")
    team.settle()

    assert machine.fetch(f"http://{machine.address}", "-HHost:0.1") == f"accept.1 {HOSTILE}"
    config = json.loads((machine.etc / "cluster-config.json").read_text())
    assert config["labels"] == classes["odd"]["labels"]
    address = team.node("accept.1")["address"]
    assert machine.lookup("accept.1.nodes.mesh.internal", server=address) == [address]
    assert "rule drop" in machine.sh("test ! -e /run/owned; nft list table inet nodemesh")
