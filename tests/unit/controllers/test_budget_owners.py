"""An owner that is gone holds no host, even if the operator crashed just after it took one."""

import asyncio
from datetime import UTC, datetime
from unittest import mock

import pytest

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.controllers.deployments.reconciler import DeploymentReconciler
from nodemesh.controllers.disruption.budgets import Budgets
from nodemesh.controllers.runtime.plans import Plans
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.upgrades.reconciler import UpgradeReconciler
from nodemesh.planning.core.records import DeploymentRecord
from nodemesh.planning.deployments.dispatch import owner_of
from nodemesh.planning.disruption.record import Disruption, DisruptionRecord, Impact, Stage
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.upgrades import rollout
from nodemesh.planning.upgrades.release import Release
from nodemesh.protocol.report import Liveness, Report
from tests.support.planning import fleet

CLUSTER = Key("team", "mesh")


async def start_operator(store, owner, stage):
    """Run every round that the first plan causes. The cluster asks for no work."""
    taken = Disruption(owner, Impact.REBOOT, stage, datetime.now(UTC))
    store.records.disruptions.assume(CLUSTER, DisruptionRecord({"n0": taken}))
    store.clusters.get = {CLUSTER: NodeCluster(metadata=CLUSTER._asdict())}.get
    hosts = {n: HostView(m, Report(Liveness(1, "converged"))) for n, m in fleet(1).items()}
    plans, agents = Plans(), mock.Mock(hosts=lambda *_: hosts, release=Release())
    budgets = Budgets(store, agents, plans)
    DeploymentReconciler(store, agents, plans, budgets)
    UpgradeReconciler(store, agents, plans, budgets, lambda _: None)
    plans.put(CLUSTER, mock.Mock(quorum=None, suspended=False, schedules={}, stages={}))
    while rounds := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait_for(asyncio.gather(*rounds), 20)


@pytest.fixture
def store():
    save = mock.AsyncMock(return_value={"metadata": {"resourceVersion": "1"}})
    return Store(mock.MagicMock(save=save, delete=mock.AsyncMock()))


@pytest.mark.parametrize(
    ("owner", "stage"),
    [
        (rollout.OWNER, Stage.WORKING),
        (owner_of("os"), Stage.WORKING),
        (owner_of("os"), Stage.WITHDRAWING),
    ],
)
def test_a_host_is_given_back_although_only_the_budget_remembers_its_owner(store, owner, stage):
    asyncio.run(start_operator(store, owner, stage))
    assert store.records.disruptions[CLUSTER].hosts == {}


def test_giving_a_host_back_leaves_another_clusters_deployment_of_that_name_alone(store):
    record = DeploymentRecord("other", "1", updated=("x",))
    store.records.deployments.assume(CLUSTER.sibling("os"), record)
    asyncio.run(start_operator(store, owner_of("os"), Stage.WORKING))
    assert store.records.disruptions[CLUSTER].hosts == {}
    assert store.records.deployments[CLUSTER.sibling("os")] == record
