"""Reaching into the operator's namespace, and making the API server refuse its writes."""

import contextlib
import json

from nodemesh.protocol.messages import Leave
from tests.support.programs import web
from tests.support.waiting import eventually

SYSTEM = "nodemesh-system"


def records(team, kind=None):
    """The team's record ConfigMaps, by kind and object name."""
    listed = team.kube.call("GET", "configmaps", SYSTEM, labelSelector="nodemesh.io/record")
    names = ((body["metadata"]["name"].split("."), body) for body in listed["items"])
    return {
        (name[0], name[2]): body
        for name, body in names
        if name[1] == team.namespace and kind in (None, name[0])
    }


def lose(team, *bodies):
    for body in bodies:
        team.kube.call("DELETE", "configmaps", SYSTEM, body["metadata"]["name"])


def overwrite(team, body, text):
    patch = {"data": {"record.json": text}}
    team.kube.call("PATCH", "configmaps", SYSTEM, body["metadata"]["name"], patch)


def content(body):
    return body["data"]["record.json"]


def refusing(team, expression):
    """An admission policy refuses the operator's writes for which `expression` holds."""
    operator = "request.userInfo.username.endsWith(':nodemesh')"
    return refusing_anyone(team.kube, team.namespace, f"{operator} && ({expression})")


@contextlib.contextmanager
def refusing_anyone(kube, name, expression):
    resources = ["configmaps", "secrets", "nodes", "nodeclusters", "nodeservices"]
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule | {"resources": resources}]},
            "validations": [
                {
                    "expression": f"request.name != '{name}' && !({expression})",
                    "message": "the policy says no",
                }
            ],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    text = "\n".join(json.dumps(common | {"kind": k, "spec": spec}) for k, spec in specs.items())
    kube.kubectl("create", "-f-", stdin=text)
    try:
        probe = ("create", "configmap", name, "--dry-run=server")
        eventually(lambda: "says no" in kube.kubectl(*probe, check=False).stderr)
        yield
    finally:
        kube.kubectl("delete", "-f-", stdin=text)


def with_service(team):
    """A mesh with a service, whose agents keep every document that they apply from now on."""
    agents = team.simulated_mesh("ab")
    team.add_service("web", **web(replicas=2))
    team.wait_service("web")
    team.settle()
    for agent in agents:
        agent.documents = [agent.document]
        agent.tamper = lambda answer, a=agent: a.documents.append(a.document) or answer
    return agents


def nothing_was_taken_from(agents):
    def held(document):
        members = {name: member["address"] for name, member in document["members"].items()}
        return document["gossipKey"], members, document["private"].get("duties")

    for agent in agents:
        key, members, instances = held(agent.documents[0])
        for later_key, later_members, later_instances in map(held, agent.documents):
            assert (later_key, later_instances) == (key, instances)
            assert later_members.items() >= members.items()
        assert (agent.commands(Leave), agent.refusal) == ([], None)
    return True
