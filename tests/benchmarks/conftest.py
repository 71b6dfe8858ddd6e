"""Benchmarks use the tests' lab, without the watch that checks every status: it would be timed."""

import contextlib
import gc
import resource
import shutil

import pytest

from tests.benchmarks.bare import BareClient
from tests.benchmarks.figures import ROOT
from tests.benchmarks.shares import Shares
from tests.support.hosts import Rack
from tests.support.team import Team

LOGS = ROOT / "build/bench-logs"


@pytest.fixture(scope="session")
def bare(lab, kube):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(50_000, 20, 100)  # Thousands of agents share this heap; real ones do not.
    client = BareClient(lab, kube)
    yield client
    client.close()


@pytest.fixture
def teams(lab, kube, bare, tmp_path):
    made = []

    def make():
        made.append(Team(kube, None, bare.gateway_url, tmp_path))
        return made[-1]

    yield make
    for agent in (agent for team in made for agent in team.agents):
        agent.disconnect()
    for log in lab.folder.glob("logs/operator*.log"):
        _check_log(log, "Traceback", "lost the Lease")


@pytest.fixture
def rack(lab, team):
    """Unlike the tests' own, it prints no log, which would bury the figures."""
    rack = Rack(lab, team)
    yield rack
    rack.close()
    logs = [_keep(machine.agent.log) for machine in rack.machines if machine.agent.log.exists()]
    for log in logs:
        _check_log(log, "Traceback")


@pytest.fixture
def shared_rack(lab, rack, monkeypatch):
    """A rack for so many hosts that they would starve each other, and the control plane."""
    with contextlib.closing(Shares(lab)) as shares:
        create = rack.bare
        monkeypatch.setattr(rack, "bare", lambda *given: shares.add(create(*given)))
        yield rack


def _keep(log):
    LOGS.mkdir(parents=True, exist_ok=True)
    shutil.copy(log, LOGS)
    return log


def _check_log(log, *signs):
    text = _keep(log).read_text()
    if found := [sign for sign in signs if sign in text]:
        pytest.fail(f"{LOGS / log.name} says {found[0]!r}", pytrace=False)
