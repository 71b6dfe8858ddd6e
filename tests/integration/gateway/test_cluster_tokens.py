"""Hosts that make their own Nodes, by a cluster's enrollment rules."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import yaml

from nodemesh.agent.connection.gateway import RefusedError
from nodemesh.pki import certificates, tokens
from nodemesh.pki.tokens import ClusterTarget, Token
from nodemesh.planning.node.enrollment import KEY_ANNOTATION
from nodemesh.protocol import codec, messages
from tests.support import simulated
from tests.support.team import one_line_error
from tests.support.waiting import eventually

FLEET = {
    "nodeClasses": {"big": {}},
    "pools": {"apps": {}, "vault": {}},
    "enrollmentRules": {
        "apps": {"match": {"hostnamePrefix": "app-"}, "pool": "apps", "nodeClass": "big"},
        "vault": {"match": {"hostnamePrefix": "app-vault"}, "pool": "vault", "priority": 1},
        "far": {"match": {"sourceCIDRs": ["198.51.100.0/24"]}},
    },
}


def authority(team):
    public = team.kube.call("GET", "configmaps", "nodemesh-system", "nodemesh-gateway")
    return public["data"]["ca.crt"]


def cluster_token(team, *rules, uses=1, cluster="mesh", lifetime=timedelta(hours=1)):
    admission = ClusterTarget(cluster, rules, uses)
    token, secret = tokens.create(authority(team), team.namespace, admission, lifetime)
    team.kube.call("POST", "secrets", team.namespace, body=secret)
    return token


@pytest.fixture
def ask(team):
    """Enrolls a key under a host name, and returns the name it got or the refusal."""
    team.add_cluster(**FLEET)
    gateway = team.stranger("any").gateway

    def ask(token, hostname, key=None):
        signing_request = certificates.signing_request(key or certificates.new_key())
        request = messages.EnrollRequest(token.reveal(), signing_request, hostname)
        try:
            answer = simulated.run(gateway.call(False, messages.ENROLL_PATH, request))
        except RefusedError as error:
            return str(error)
        issued = codec.decode(answer, messages.Issued)
        return certificates.named_node(certificates.read_certificate(issued.certificate))[1]

    return ask


def names(team):
    return sorted(node["metadata"]["name"] for node in team.list("nodes"))


def test_a_real_host_enrolls_by_its_name_address_and_mac_and_outlives_a_prune(team, rack):
    host = rack.bare("app-1")
    match = {
        "hostnamePrefix": "app-",
        "sourceCIDRs": [f"{host.address}/32"],
        "macPrefixes": [host.sh("cat /sys/class/net/eth0/address").strip().upper()],
    }
    rules = {"apps": FLEET["enrollmentRules"]["apps"] | {"match": match}}
    team.add_cluster(**FLEET | {"enrollmentRules": rules})
    host.give_token(team.cli("token", "create", "--cluster=mesh", "--rule=apps").stdout.strip())
    host.start_agent()
    eventually(lambda: names(team))
    assert host.pings(team.wait_node("app-1", "Converged")["address"])
    node = team.get("nodes", "app-1")
    assert node["spec"].items() >= {"cluster": "mesh", "pool": "apps", "nodeClass": "big"}.items()

    assert not {"labels", "ownerReferences"} & node["metadata"].keys()
    annotations = node["metadata"]["annotations"]
    assert annotations["kustomize.toolkit.fluxcd.io/prune"] == "disabled"
    assert "Prune=false" in annotations["argocd.argoproj.io/sync-options"]


def test_a_refusal_gives_the_reason_and_costs_no_use(team, ask):
    token = cluster_token(team, "apps", "far")
    refusal = ask(token, "db-1")
    assert "db-1 does not begin with app-" in refusal
    assert "not in sourceCIDRs" in refusal
    assert "falls under the enrollment rule vault" in ask(token, "app-vault-1")
    assert "cannot name a Node" in ask(token, "app-1_a")
    assert "cannot name a Node" in ask(token, None)
    assert "does not exist" in ask(cluster_token(team, "apps", cluster="other"), "app-1")
    assert "expired" in ask(cluster_token(team, "apps", lifetime=timedelta(seconds=-1)), "app-1")
    assert ask(token, "APP-1") == "app-1"
    assert names(team) == ["app-1"]


def test_no_node_or_identity_is_taken_over(team, ask):
    token = cluster_token(team, "apps", uses=2)
    team.add_node("app-declared")
    team.agent("app-enrolled")
    assert ask(token, "app-1") == "app-1"
    for name in ("app-declared", "app-enrolled", "app-1"):
        assert "is taken" in ask(token, name)
    assert "pool" not in team.get("nodes", "app-declared")["spec"]
    assert ask(token, "app-2") == "app-2"


def test_hosts_that_race_share_neither_a_name_nor_a_use(team, ask):
    token, key = cluster_token(team, "apps", uses=4), certificates.new_key()
    with ThreadPoolExecutor(8) as pool:
        one_name = list(pool.map(lambda _: ask(token, "app-same"), range(8)))
        list(pool.map(lambda n: ask(token, f"app-key-{n}", key), range(8)))
        many = list(pool.map(lambda n: ask(token, f"app-{n}"), range(8)))
    assert sum("is taken" in answer for answer in one_name) == 7
    assert sum(name.startswith("app-key") for name in names(team)) == 1
    assert sum("uses are spent" in answer for answer in many) == 6
    assert len(names(team)) == 4


def test_uses_and_lost_answers_outlast_a_restart(team, ask, control):
    token = cluster_token(team, "apps", uses=2)
    answered, interrupted = certificates.new_key(), certificates.new_key()
    assert ask(token, "app-1", answered) == "app-1"
    # What an operator leaves behind that dies just after it has created the Node.
    mark = {KEY_ANNOTATION: certificates.fingerprint(interrupted.public_key())}
    team.create("Node", "app-2", {"cluster": "mesh"}, annotations=mark)
    control.restart_operator()

    assert ask(token, "app-renamed", answered) == "app-1"
    assert "is taken" in ask(token, "app-2")
    assert ask(token, "app-2", interrupted) == "app-2"
    assert "uses are spent" in ask(token, "app-3")
    team.wait_node("app-1", "Pending")
    team.delete("nodes", "app-1")
    assert "already used" in ask(token, "app-1", answered)
    assert names(team) == ["app-2"]


def test_the_command_line_makes_lists_and_revokes_cluster_tokens(team, ask, tmp_path):
    create = ["token", "create", "--cluster=mesh"]
    assert "it has apps, far, vault" in one_line_error(team.cli(*create, "--rule=ap"))
    assert "give either" in one_line_error(team.cli(*create, "--node=a"))
    (tmp_path / "ca.crt").write_text(authority(team))
    offline = ["--offline", "--ca-file", tmp_path / "ca.crt"]
    done = team.cli(*create, "--rule=far", "--rule=apps", "--uses=3", *offline)
    team.kube.call("POST", "secrets", team.namespace, body=yaml.safe_load(done.stdout))
    token = Token.parse(done.stderr)

    assert ask(token, "app-1") == "app-1"
    _, row = team.cli("token", "list").stdout.splitlines()
    assert row.split()[:5] == [token.id, "-", "mesh", "apps,far", "3"]
    assert team.cli("token", "revoke", token.id).returncode == 0
    assert "revoked" in ask(token, "app-2")
