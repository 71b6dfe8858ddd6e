"""An answer that keeps coming back, which a healthy API server cannot be made to give."""

import asyncio
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from nodemesh.api.base import Key
from nodemesh.kube.client import ApiError, ConflictError, NotFoundError, RefusedError
from nodemesh.kube.records import Records
from nodemesh.planning.core.records import NodeRecord


def counted():
    return REGISTRY.get_sample_value("nodemesh_reconcile_errors_total", {"queue": "record"}) or 0


@pytest.mark.parametrize(
    "error", [ConflictError(409, "no"), NotFoundError(404, "no"), ApiError(500, "no")]
)
def test_it_ends_as_a_refusal_that_is_logged_and_counted(error, caplog):
    api = mock.Mock(get=mock.AsyncMock(return_value=None), save=mock.AsyncMock(side_effect=error))
    table, key, before = Records(api).nodes, Key("team", "a"), counted()
    with pytest.raises(RefusedError):
        asyncio.run(table.put(key, NodeRecord("identity")))
    assert (table.get(key), counted()) == (None, before + 1)
    assert "times in a row" in caplog.text
