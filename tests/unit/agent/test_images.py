"""Image names, logins, failures and retention. The real Podman is in e2e/services/test_images."""

import asyncio
import base64
import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.connection.proxy import ProxySettings
from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features.images import failures, pull, retention, storage
from nodemesh.agent.features.images.failures import PullError
from nodemesh.agent.features.images.logins import Logins
from nodemesh.agent.features.images.names import Reference
from nodemesh.agent.features.images.step import Images
from nodemesh.agent.workloads.engines import podman
from nodemesh.agent.workloads.engines.podman import Index
from nodemesh.protocol.images import Image, ImageState
from nodemesh.protocol.mesh import Private
from nodemesh.protocol.programs import Program
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.services import Check, Workload
from nodemesh.protocol.steps import Permission

DIGEST = "sha256:" + "a" * 64
KEY = "0" * 10


def reference(name):
    return Reference.of(Image(name))


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("postgres", "docker.io/library/postgres:latest"),
        ("postgres:17.2", "docker.io/library/postgres:17.2"),
        ("bitnami/redis:7", "docker.io/bitnami/redis:7"),
        ("docker.io/nginx", "docker.io/library/nginx:latest"),
        ("index.docker.io/nginx", "docker.io/library/nginx:latest"),
        ("localhost/web", "localhost/web:latest"),
        ("registry:5000/web", "registry:5000/web:latest"),
        ("registry:5000", "docker.io/library/registry:5000"),
        ("GHCR.io/a/b/c:V1", "ghcr.io/a/b/c:V1"),
        (f"postgres:17@{DIGEST}", f"docker.io/library/postgres@{DIGEST}"),
        # Podman would take these for files of the host.
        ("docker-archive:image", "docker.io/library/docker-archive:image"),
        ("dir:etc", "docker.io/library/dir:etc"),
    ],
)
def test_a_name_means_what_it_does_in_docker(name, full):
    assert str(reference(name)) == full


@given(st.from_regex(r"([a-z]{1,3}(\.io|:5)?/){0,2}[a-z]{1,3}(:[a-z0-9.]{1,3})?", fullmatch=True))
def test_a_full_name_means_itself(name):
    assert reference(str(reference(name))) == reference(name)


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def login_for(name, config):
    image = reference(name)
    entry = json.loads(Logins(config, image).file())["auths"].get(image.repository)
    return entry and base64.b64decode(entry["auth"]).decode()


@pytest.mark.parametrize(
    ("name", "server"),
    [
        ("postgres", "https://index.docker.io/v1/"),
        ("shop/api", "docker.io"),
        ("shop/api", "registry-1.docker.io"),
        ("r.test:5000/api", "https://R.test:5000/"),
        ("r.test/team/api", "r.test/team"),
        ("eu.r.test/api", "*.r.test"),
    ],
)
@pytest.mark.parametrize(
    "entry",
    [
        {"auth": encoded("me:p:ä")},
        {"auth": encoded("me:p:ä\n") + "\n"},
        {"auth": encoded("me:p:ä").rstrip("="), "email": None},
        {"username": "me", "password": "p:ä"},
    ],
)
def test_a_login_is_found_however_it_was_written(name, server, entry):
    others = {"other.test": {"auth": encoded("you:x")}, "r.test/tea": {"auth": encoded("you:x")}}
    assert login_for(name, "\ufeff" + json.dumps({"auths": {server: entry} | others})) == "me:p:ä"


def test_a_secret_cannot_name_a_program_and_is_never_quoted():
    image = reference("r.test/api")
    helpers = Logins('{"credHelpers": {"r.test": "x"}, "auths": {"r.test": {}}}', image)
    assert helpers.file() == b'{"auths": {}}'
    assert "has no login for r.test" in helpers.remedy()
    for text in ("hunter2", '{"auths": "hunter2"}', '{"x":' + "[" * 60000):
        with pytest.raises(PullError, match="kubectl create secret") as raised:
            Logins(text, image)
        assert "hunter2" not in str(raised.value)


# The lab's registry cannot give these answers, so they are only examples of Podman's words.
@pytest.mark.parametrize(
    ("cause", "failure", "remedy"),
    [
        ("requested access to the resource is denied", "LoginRefused", "check the name"),
        ("unable to retrieve auth token: invalid username/password: x", "LoginRefused", "LOGIN"),
        ("invalid status code from registry 403 (Forbidden)", "LoginRefused", "LOGIN"),
        ("toomanyrequests: You have reached your pull rate limit", "RegistryUnreachable", "wait"),
        ("received unexpected HTTP status: 503 Service Unavailable", "RegistryUnreachable", "DNS"),
        ("dial tcp: lookup r.test: no such host", "RegistryUnreachable", "DNS"),
        ("proxyconnect tcp: dial tcp 192.0.2.1:80: refused", "RegistryUnreachable", "NO_PROXY"),
        ("write /var/lib/x: no space left on device", "DiskFull", "make room"),
        (
            "(Mirrors also failed: [m.test/a: unauthorized]): manifest unknown",
            "ImageNotFound",
            "tag",
        ),
        ("mkdir /x: permission denied: no", "PullFailed", "permission denied"),
        ("something \x1b[2Jnew", "PullFailed", "something [2Jnew"),
    ],
)
def test_a_failure_gets_its_remedy(cause, failure, remedy):
    said = f"Error: initializing source docker://r.test/a:timeout: {cause}\n"
    error = failures.explain(said, reference("r.test/a:timeout"), "LOGIN")
    assert error.failure == failure
    assert remedy in str(error)


def test_podman_gets_the_agents_proxy():
    assert pull.proxy_variables(ProxySettings(1)) == {}
    variables = pull.proxy_variables(ProxySettings(1, "me:p@ss/@proxy.test", "a.test; 10.0.0.0/8"))
    assert variables["HTTPS_PROXY"] == "http://me:p%40ss%2F@proxy.test:1080"
    assert variables["NO_PROXY"] == "a.test,10.0.0.0/8"


def mesh(*keys, services=("web",), images=None):
    workloads = {key: Workload("web", Check(1, 1, 1), Program((), image=key)) for key in keys}
    images = images or {key: Image(key, key) for key in keys}
    return SimpleNamespace(private=Private(workloads=workloads, images=images), services=services)


def test_broken_releases_do_not_push_out_the_last_good_images():
    index = Index(1, {name: name for name in ("v1", "v2", "v3", "bad", "worse")})

    def unused(view, *ready):
        nonlocal index
        states = {key: InstanceState(key in ready) for key in view.private.workloads}
        index = retention.updated(index, view, states)
        return retention.unused(index) - {"bad", "worse"}

    assert unused(mesh("v1"), "v1") == {"v2", "v3"}
    assert unused(mesh("v1", "v2"), "v1", "v2") == {"v3"}
    assert unused(mesh("v2", "v3"), "v2", "v3") == {"v1"}
    assert unused(mesh("bad")) == unused(mesh("worse")) == unused(mesh()) == {"v1"}
    assert {"bad", "worse"} <= retention.unused(index)
    unused(mesh("v2"), "v2")
    assert index.good == {"web": ("v2", "v3")}
    assert unused(mesh(services=())) == {"v1", "v2", "v3"}


def test_the_layers_below_an_unfinished_one_are_stray(monkeypatch, tmp_path):
    monkeypatch.setattr(podman, "FOLDER", tmp_path)
    layers = [
        {"id": "base", "diff-digest": "b"},
        {"id": "container", "parent": "base"},
        {"id": "whole", "parent": "base", "diff-digest": "w"},
        {"id": "cut", "parent": "whole", "flags": {"incomplete": True}},
    ]
    for kind, records in {"layers": layers, "images": [{"id": "i", "layer": "base"}]}.items():
        (folder := podman.storage() / f"overlay-{kind}").mkdir(parents=True)
        (folder / f"{kind}.json").write_text(json.dumps(records))
    assert storage.stray_layers() == [["b", "w"]]


@pytest.fixture
def reported(monkeypatch, tmp_path):
    """Attends to one image on a host with only these programs, and returns its state."""
    monkeypatch.setattr(podman, "FOLDER", tmp_path / "images")
    monkeypatch.setattr(podman, "RUN_FOLDER", tmp_path / "run")
    monkeypatch.setenv("PATH", str(tmp_path))

    async def attend(image, allowed):
        async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
            context = AgentContext(tmp_path, frozenset(allowed), tasks, None)
            step = Images(context)
            await step.attend(SimpleNamespace(mesh=mesh(images={KEY: image})))
            await context.reporter.until(lambda r: r.images[KEY].digest or r.images[KEY].failure)
            state = context.reporter.report.images[KEY]
            await step.attend(SimpleNamespace(mesh=mesh()))
        return state

    def run(image, allowed=(Permission.SERVICES,), **programs):
        for name, script in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return asyncio.run(attend(image, allowed))

    return run


def test_a_missing_or_old_engine_is_named_with_the_remedy(reported):
    def message(**programs):
        state = reported(Image("r.test/a"), **programs)
        assert state.failure == "EngineUnusable"
        return state.message

    assert "`scripts/install-agent --with podman`" in message()
    assert re.search("Podman 3.4.4, and 4.3 .*bundle", message(podman="echo podman version 3.4.4"))
    assert "crun is missing; run `scripts/install-agent`" in message(podman="echo 4.3.1")
    assert "crun 0.17, and 1.8 or newer" in message(crun="echo crun version 0.17")


def test_no_program_runs_for_an_image_that_is_here_or_not_allowed(reported, tmp_path):
    spy = f"echo 5.0 > {tmp_path}/ran"
    assert "--allow services" in reported(Image("r.test/a"), (), podman=spy).message
    assert not podman.FOLDER.exists()
    (podman.storage() / "overlay-images/id").mkdir(parents=True)
    podman.write_index(Index(1, {DIGEST: "id"}))
    assert reported(Image("r.test/a", DIGEST)) == ImageState(DIGEST)
    assert reported(Image(f"r.test/a@{DIGEST}")) == ImageState(DIGEST)
    assert not (tmp_path / "ran").exists()
