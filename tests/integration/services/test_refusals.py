"""A service that Kubernetes cannot store or serve says so, and holds up no other."""

import contextlib
import json

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.programs import large_environment, web
from tests.support.tls import self_signed
from tests.support.waiting import eventually

RUN = {"command": ["/bin/sleep", "1000"], "drainTime": "1s"}


def ids(status):
    return [instance["id"] for instance in status["instances"]]


def test_an_edit_that_does_not_fit_the_record_stalls_only_its_service(team):
    (a,) = team.simulated_mesh("a")
    team.add_service("big", **RUN, env=large_environment(600_000))
    team.add_service("huge", **RUN, env=large_environment(1_110_000))
    before = ids(team.wait_service("big"))
    assert not team.wait_service("huge", "SpecTooLarge").get("instances")

    team.edit_service("big", env=large_environment(600_000, "y"))
    status = team.wait_service("big", "SpecTooLarge")
    assert "under 500,000" in status["message"]
    assert (ids(status), status["instances"][0]["updated"]) == (before, False)
    team.wait("nodeservices", "big", Stalled="True", readyReplicas=1)
    team.add_service("web", **RUN)
    team.wait_service("web")

    team.edit_service("big", replicas=0)
    team.wait_service("big")
    team.edit_service("big", replicas=1)
    team.wait_service("big")
    assert "yyy" in json.dumps(a.workloads)


@contextlib.contextmanager
def record_refused(team, service):
    """An admission policy refuses every change of this one record."""
    name, prefix = team.namespace, f"service.{team.namespace}.{service}."
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["UPDATE", "DELETE"]}]},
        "validations": [
            {"expression": f"!oldObject.metadata.name.startsWith('{prefix}')", "message": "frozen"}
        ],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    base = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    items = [
        base | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        base | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    team.kube.kubectl("apply", "-f-", stdin=text)
    try:
        records = team.kube.call("GET", "configmaps", "nodemesh-system")["items"]
        (record,) = (n for r in records if (n := r["metadata"]["name"]).startswith(prefix))
        trial = ("-n", "nodemesh-system", "delete", "configmap", record, "--dry-run=server")
        eventually(lambda: "frozen" in team.kube.kubectl(*trial, check=False).stderr)
        yield
    finally:
        team.kube.kubectl("delete", "-f-", stdin=text)


def test_every_refused_write_of_a_record_is_in_its_services_status(team):
    team.simulated_mesh("ab")
    team.add_service("web", **RUN, placement={"nodes": ["a", "b"]})
    before = ids(team.wait_service("web"))

    def refused(what):
        eventually(lambda: what in team.wait_service("web", "WriteRefused")["message"])
        status = team.wait_service("web", "WriteRefused")
        assert "frozen" in status["message"]
        assert ids(status) == before

    with record_refused(team, "web"):
        team.edit_node("a", maintenance=True)
        refused("instances stay as they are")
        team.add_service("other", **RUN)
        team.wait_service("other")
        team.edit_service("web", replicas=2)
        refused("spec is not applied")
        team.kube.call("DELETE", "nodeservices", team.namespace, "web")
        eventually(lambda: "be deleted" in team.wait_service("web", "WriteRefused")["message"])
        team.settle()
    eventually(lambda: team.get("nodeservices", "web") is None)


@contextlib.contextmanager
def secrets_forbidden(team):
    def set_resource(old, new):
        rules = json.loads(team.kubectl("get", "clusterrole/nodemesh-operator", "-ojson").stdout)
        number = next(n for n, rule in enumerate(rules["rules"]) if rule["resources"] == [old])
        patch = [{"op": "replace", "path": f"/rules/{number}/resources", "value": [new]}]
        team.kubectl(
            "patch", "clusterrole/nodemesh-operator", "--type=json", "-p", json.dumps(patch)
        )

    set_resource("secrets", "nothing")
    try:
        yield
    finally:
        set_resource("nothing", "secrets")


def test_a_secret_that_is_refused_or_unusable_fails_only_the_services_that_name_it(team):
    (a,) = team.simulated_mesh("a")
    team.edit_node("a", ingress=True)

    def using(secret):
        team.add_secret(secret, {"key": "hunter2"})
        return [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": secret, "key": "key"}}}]

    pair = self_signed(ec.generate_private_key(ec.SECP256K1()), x509.DNSName("a.test"))
    team.add_secret("pair", pair)
    tls = {"mode": "Secret", "secretName": "pair"}
    team.add_service("curve", **web(ingress={"hosts": ["a.test"], "tls": tls}))
    assert "secp256k1" in team.wait_service("curve", "SecretUnavailable")["message"]

    team.add_service("old", **RUN, env=using("first"))
    before = team.wait_service("old")["instances"]
    with secrets_forbidden(team):
        status = team.wait_service("old", "SecretUnavailable")
        assert ("is forbidden" in status["message"], status["instances"]) == (True, before)
        team.add_service("new", **RUN, env=using("second"))
        team.add_service("plain", **RUN)
        assert "is forbidden" in team.wait_service("new", "SecretUnavailable")["message"]
        team.wait_service("plain")
        team.settle()
        assert "hunter2" in json.dumps(a.workloads[before[0]["id"]])
    team.wait_service("new")
    assert team.wait_service("old")["instances"] == before


def test_an_old_instance_stays_until_connected_ingress_nodes_have_applied_its_successor(team):
    _, b, c = team.simulated_mesh()
    for name in "bc":
        team.edit_node(name, ingress=True)
    spec = {"placement": {"nodes": ["a"]}, "ingress": {"hosts": ["web.test"]}, "drainTime": "1s"}
    team.add_service("web", **web(**spec))
    (old,) = ids(team.wait_service("web"))
    team.take_offline(c)
    b.failing["ingress"] = "the disk is full"
    team.edit_service("web", **web(8081, **spec))
    status = team.wait_service("web", "ProxyPending")
    assert "applied on b;" in status["message"]
    assert (old in ids(status), status["readyReplicas"]) == (True, 2)

    b.failing.clear()
    team.request_reconcile("nodes", "b")
    assert old not in ids(team.wait_service("web"))
