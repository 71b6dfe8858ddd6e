"""The gateway serves the bundles to anyone, within limits, and `token create` prints the line."""

import contextlib
import http.client
import random
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from nodemesh.gateway.downloads import MAX_DOWNLOADS
from nodemesh.lab.site import GATEWAY_URL
from tests.support.team import one_line_error
from tests.support.waiting import eventually

# Larger than all the buffers on the way, so that a caller who does not read keeps its turn.
ARCHIVE = random.Random(1).randbytes(30_000_000)


@pytest.fixture
def bundles(control):
    folder = Path(tempfile.mkdtemp(dir=sys.prefix))  # The operator's user can see this place.
    folder.chmod(0o755)
    for name, content in {"join.sh": b"script", "base.tar.gz": ARCHIVE, ".hidden": b""}.items():
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o644)
    control.restart_operator(bundles=str(folder))
    yield folder
    shutil.rmtree(folder)


@contextlib.contextmanager
def download(agent, name, enrolled=False):
    identity, url = agent.credentials.identity, agent.gateway.url
    tls = identity.tls if enrolled else identity.anonymous_tls
    with contextlib.closing(http.client.HTTPSConnection(url.host, url.port, context=tls)) as client:
        client.request("GET", f"/v1/bundles/{name}")
        yield client.getresponse()


def get(agent, name, enrolled=False):
    with download(agent, name, enrolled) as response:
        return response.status, response.read()


def test_downloads_are_limited_and_leave_agents_served(bundles, team):
    (agent,) = team.simulated_mesh("a")
    with contextlib.ExitStack() as stalled:
        for _ in range(MAX_DOWNLOADS):
            assert stalled.enter_context(download(agent, "base.tar.gz")).status == 200
        assert get(agent, "base.tar.gz") == (429, b"too many hosts are downloading at once")
        assert get(agent, "join.sh") == (200, b"script")
        assert get(agent, "base.tar.gz", enrolled=True) == (200, ARCHIVE)
        team.open_port(7000)
        team.settle()
    eventually(lambda: get(agent, "base.tar.gz") == (200, ARCHIVE))

    for name in ("missing", ".hidden", "..%2Fpyvenv.cfg", "%2Fetc%2Fpasswd", "%00"):
        assert get(agent, name)[0] == 404
    (bundles / "join.sh").unlink()
    assert b"the operator has no bundles" in get(agent, "join.sh")[1]


def test_the_line_names_the_operators_gateway_and_a_mistake_makes_no_token(team, control):
    create = ("token", "create", "--node", "a")
    assert "add --print-command" in one_line_error(team.cli(*create, "--allow", "services"))
    wrong = team.cli(*create, "--print-command", "--gateway", "mesh.example.com:8443")
    assert "must look like https://HOST:PORT" in one_line_error(wrong)
    assert team.kubectl("get", "secrets", "-oname").stdout == ""

    (line,) = team.cli(*create, "--print-command").stdout.splitlines()
    assert f'"{GATEWAY_URL}/v1/bundles/join.sh"' in line

    control.restart_operator(gateway_url="")
    assert "pass --gateway" in one_line_error(team.cli(*create, "--print-command"))
