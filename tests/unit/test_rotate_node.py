"""When `nodemesh rotate node` calls a key rotated."""

import contextlib
from unittest.mock import AsyncMock

import pytest
from typer.testing import CliRunner

from nodemesh.api.node import Node
from nodemesh.cli import kubectl, rotate
from nodemesh.kube import requests


def node(key, is_ready):
    ready = {
        "type": "Ready",
        "status": str(is_ready),
        "reason": "Converged" if is_ready else "Applying",
        "message": "revision 2",
        "observedGeneration": 1,
        "lastTransitionTime": "2030-01-01T00:00:00Z",
    }
    status = {"publicKey": key, "conditions": [ready]}
    metadata = {"namespace": "team", "name": "a", "uid": "1", "resourceVersion": "1"}
    return Node.read({"metadata": metadata, "spec": {"cluster": "mesh"}, "status": status})


@pytest.mark.parametrize(
    "statuses",
    [
        [("old", True), ("new", True)],
        [("old", True), ("old", True), ("new", False), ("new", True)],
    ],
)
def test_it_waits_until_the_host_has_applied_the_new_key(monkeypatch, statuses):
    fetch = AsyncMock(side_effect=[node(*status) for status in statuses])
    monkeypatch.setattr(requests, "fetch", fetch)
    monkeypatch.setattr(requests, "connect", lambda *_: contextlib.nullcontext(AsyncMock()))
    monkeypatch.setattr(kubectl, "warn_if_stale", AsyncMock())
    monkeypatch.setattr(rotate, "_POLL", 0)
    done = CliRunner().invoke(rotate.app, ["node", "a"], catch_exceptions=False)
    assert done.stdout.endswith("a: rotated, and its public key is now new\n")
    assert fetch.await_count == len(statuses)
