"""What becomes of a NodeRequest after ten minutes. The controller is given an older copy of it."""

import asyncio
from types import SimpleNamespace

import pytest

from nodemesh.api.request import NodeRequest
from nodemesh.controllers.requests.reconciler import RequestReconciler
from nodemesh.kube import client
from nodemesh.kube.cache import Cache
from tests.support.team import manifest


def create(team, **metadata):
    body = manifest("NodeRequest", "", {"action": "Graph", "target": "mesh"})
    body = team.kube.call(
        "POST", "noderequests", team.namespace, body=body | {"metadata": metadata}
    )
    return body["metadata"]["name"]


def reconcile(team, name, *, old):
    body = team.get("noderequests", name)
    if old:
        body["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"

    async def once():
        async with client.connect(team.kube.kubeconfig) as api:
            (requests := Cache(api, NodeRequest)).put(body)
            controller = RequestReconciler(SimpleNamespace(requests=requests), None, None)
            return await controller._reconcile(NodeRequest.read(body).key)

    return asyncio.run(once())


def test_an_unanswered_one_is_refused(team, control):
    control.stop_operator()
    name = create(team, name="late")
    reconcile(team, name, old=True)
    assert "over ten minutes old" in team.condition("noderequests", name, "Stalled")["message"]


def test_an_answered_one_is_deleted_unless_it_has_a_name_of_its_own(team):
    left, declared = create(team, generateName="graph-"), create(team, name="declared")
    for name in (left, declared):
        team.wait("noderequests", name, Stalled="True")
    assert reconcile(team, left, old=False) == pytest.approx(600, abs=120)
    assert len(team.list("noderequests")) == 2

    for name in (left, declared):
        reconcile(team, name, old=True)
    assert [request["metadata"]["name"] for request in team.list("noderequests")] == [declared]
