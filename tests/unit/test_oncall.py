"""What the commands show of a large cluster, of a quorum's steps, and with no CRDs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import IPv4Address, IPv4Network
from types import SimpleNamespace

from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.node import Node
from nodemesh.api.quorum import QuorumStatus
from nodemesh.cli.graph import draw
from nodemesh.cli.overview import Overview
from nodemesh.controllers.requests.examination import _clock
from nodemesh.planning.core.records import Membership, Traits
from nodemesh.planning.preview import forecast
from nodemesh.planning.quorum.plan import QuorumPlan
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol.diagnosis import GraphNode, Links
from nodemesh.protocol.report import Report
from tests.support.team import nodemesh, one_line_error


def observed(kind, name, failure=None):
    ready = {
        "type": "Ready",
        "status": str(failure is None),
        "reason": "ApplyFailed" if failure else "Converged",
        "message": failure or "",
        "observedGeneration": 0,
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }
    status = {"observedGeneration": 0, "conditions": [ready]}
    return kind.read({"metadata": {"name": name}, "spec": {}, "status": status})


def test_a_thousand_nodes_fit_on_one_screen():
    nodes = [observed(Node, f"n{n}", f"fault {n % 50}" if n > 700 else None) for n in range(1000)]
    lines = list(Overview(observed(NodeCluster, "big"), nodes, [], []).lines())
    assert len(lines) <= 32
    assert lines[3].startswith("Node n701, n751, n801, n851, n901 and 1 more: ApplyFailed")
    assert lines[-1] == "and 988 more: 701 ready, 287 ApplyFailed"

    views = [GraphNode(f"n{n}", "", Links(998, down=("n999",))) for n in range(999)]
    lines = list(draw([*views, GraphNode("n999", "", error="it is away")]))
    assert len(lines) <= 24
    assert lines[0] == "n999: unknown, since it is away"


def test_a_clock_is_wrong_only_beyond_the_time_that_the_question_took():
    assert _clock("a", 1050, 1000, 1040).result == "ok"
    assert _clock("a", 700, 1000, 1040).message == "300 s behind the operator's"


def quorum_steps(candidates, healthy):
    spec = NodeClusterSpec.model_validate({"quorum": {"initialPeers": ["a", "b", "c"]}})
    status = QuorumStatus(leader="a", voters=("a", "b", "c"))
    plan = SimpleNamespace(spec=spec, quorum=QuorumPlan(status, [], healthy=frozenset(healthy)))
    place = (IPv4Address("10.0.0.1"), IPv4Network("10.1.0.0/24"), Traits("control-plane"))
    hosts = dict.fromkeys(candidates, HostView(Membership("c", "m", "mesh0", *place), Report()))
    return [" ".join([e.subject, *e.hosts]) for e in forecast.of_quorum(plan, plan, hosts)]


def test_a_plan_follows_the_quorums_steps_to_their_end():
    assert quorum_steps("abc", healthy="abc") == []
    assert quorum_steps("bcd", healthy="abc") == ["transfer b", "remove a", "add d", "promote d"]
    assert quorum_steps("ac", healthy="ab") == ["wait"]


def test_a_cluster_without_the_crds_is_told_how_to_get_them(tmp_path):
    class Bare(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Bare) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
            ],
        }
        (kubeconfig := tmp_path / "config").write_text(json.dumps(config))
        said = one_line_error(nodemesh("status", "--kubeconfig", kubeconfig))
        server.shutdown()
    assert "nodemesh crds | kubectl apply" in said
