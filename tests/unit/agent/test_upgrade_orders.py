"""Which agents can upgrade themselves, and which archives they refuse."""

import asyncio
import hashlib
import io
import tarfile

import pytest
from yarl import URL

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.install import archives, installation
from nodemesh.agent.install.bundle import Bundle
from nodemesh.agent.linux import init
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.upgrade import record, upgrader
from nodemesh.protocol.bundles import Archive, Manifest
from nodemesh.protocol.messages import UpgradeAgent
from nodemesh.protocol.steps import Permission
from nodemesh.protocol.upgrades import UpgradeOrder

CURRENT = installation.release_folder("0" * 12)


def packed(name="bin/python"):
    content = io.BytesIO()
    with tarfile.open(mode="w:gz", fileobj=content) as members:
        members.addfile(tarfile.TarInfo(name))
    return content.getvalue()


def describe(content):
    return Archive("base.tar.gz", hashlib.sha256(content).hexdigest(), len(content), 4096)


@pytest.mark.parametrize(
    ("systemd", "root", "is_service", "words"),
    [
        (False, CURRENT, False, "has no systemd"),
        (True, None, True, "not installed from a bundle"),
        (True, installation.HOME / "by-hand", True, "not the service"),
        (True, installation.release_folder("1" * 12), True, "not the service"),
        (True, CURRENT, False, "not the service"),
    ],
)
def test_an_agent_says_why_it_cannot_upgrade(monkeypatch, systemd, root, is_service, words):
    monkeypatch.setattr(init, "is_systemd", lambda: systemd)
    monkeypatch.setattr(init, "is_agents_service", lambda: is_service)
    monkeypatch.setattr(installation, "current", lambda: CURRENT)
    assert words in upgrader.find_obstacle(root and Bundle(root, Manifest(1, "1", "amd64", {}, {})))


@pytest.mark.parametrize(
    ("allowed", "words"), [((), "--allow upgrades"), ((Permission.UPGRADES,), "has no systemd")]
)
def test_an_agent_that_may_not_or_cannot_refuses_the_order(monkeypatch, tmp_path, allowed, words):
    monkeypatch.setattr(init, "is_systemd", lambda: False)
    monkeypatch.setattr(record, "read", lambda: None)
    context = AgentContext(tmp_path, frozenset(allowed), None, None)
    order = UpgradeAgent(1, UpgradeOrder("a", "9", describe(packed())))
    with pytest.raises(HostError, match=words):
        asyncio.run(upgrader.Upgrader(context, URL(), None).take(order))
    assert context.reporter.report.upgrade.attempt is None


@pytest.mark.parametrize(
    ("promised", "sent", "words"),
    [
        (packed(), packed("other"), "is damaged"),
        (packed(), packed()[:-9], "is damaged"),
        (packed(), packed() + b"more", "is damaged"),
        (b"no archive", b"no archive", "cannot unpack"),
        (packed("../../outside"), None, "cannot unpack"),
    ],
    ids=["other", "shorter", "longer", "no archive", "outside"],
)
def test_a_bad_archive_leaves_nothing(tmp_path, promised, sent, words):
    async def download(_):
        yield sent or promised

    async def fetch():
        async with archives.workspace(tmp_path / "work"):
            await archives.fetch(download, describe(promised), tmp_path / "work")

    with pytest.raises(HostError, match=words):
        asyncio.run(fetch())
    assert list(tmp_path.iterdir()) == []
