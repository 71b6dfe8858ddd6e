"""Versions, digests and pulls."""

import pytest

from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.services.scheduling import version_of
from nodemesh.protocol import codec
from tests.support.model_cluster import DATA, ModelCluster
from tests.support.model_host import IMAGE, digest

BASE = {"cluster": "c", "image": IMAGE, "ports": [{"name": "http", "port": 80}]}
LOGIN = {".dockerconfigjson": "hunter2"}


def version(**spec):
    return version_of(NodeServiceSpec.model_validate(BASE | spec), None)


@pytest.mark.parametrize(
    "edit",
    [
        {"ports": [{"name": "http", "port": 80, "publish": 8080}]},
        {"aliases": ["db"], "resolveWhenUnhealthy": True},
        {"stop": {"signal": "SIGINT", "gracePeriod": "1m"}},
        {"rollOnChange": True, "everyNode": True},
        {"resources": {"requests": {"memory": "1Gi"}}},
        {"imagePullSecret": "login"},
        {"beforeRollout": {"args": ["migrate"]}},
        {"healthCheck": {"startPeriod": "1m", "restartAfter": "1m"}},
    ],
)
def test_these_edits_replace_nothing(edit):
    assert version(**edit) == version()


def test_each_edit_of_what_runs_makes_a_version_of_its_own():
    edits = [
        *({}, {"image": "other"}, {"args": ["x"]}, {"args": []}, {"user": "x"}, {"volumes": DATA}),
        *({"workingDir": "/x"}, {"capabilities": ["NET_RAW"]}),
        {"envFrom": [{"secretRef": {"name": "x"}}]},
        {"resources": {"limits": {"memory": "1Gi"}}},
        {"healthCheck": {"command": ["true"]}},
    ]
    assert len({version(**edit) for edit in edits}) == len(edits)


def test_a_released_spec_keeps_its_version():

    wire = {"command": ["x"], "ports": BASE["ports"], "healthCheck": {"httpPath": "/"}}
    assert version(image=None, **wire) == codec.digest([wire, 80, None], 10)


def test_a_tag_is_resolved_once_until_the_restart_annotation_changes():
    cluster = ModelCluster()
    cluster.want(replicas=2)
    cluster.step()
    cluster.step()
    cluster.registry[IMAGE] = digest(2)
    for edit in ({"replicas": 2}, {"replicas": 3}, {"replicas": 3, "command": ["two"]}):
        cluster.want(**edit)
        cluster.settle()
        assert [image for _, _, image in cluster.running()] == [digest(1)] * edit["replicas"]
    assert cluster.status().image == f"{IMAGE}@{digest(1)}"
    cluster.want(replicas=3, restart="now")
    cluster.settle()
    assert [image for _, _, image in cluster.running()] == [digest(2)] * 3
    assert [len(host.mesh.private.images) for host in cluster.hosts.values()] == [1, 1, 1]


@pytest.mark.parametrize("spec", [{}, {"strategy": "Recreate"}, {"volumes": DATA}])
@pytest.mark.parametrize("command", ["good", "bad"])
def test_the_old_instance_stays_until_the_pull_is_done(spec, command):
    cluster = ModelCluster("a")
    host = cluster.hosts["a"]
    cluster.want(**spec, command=[command])
    cluster.settle()
    before = dict(host.running)
    cluster.want(**spec, image="typo")
    cluster.settle()
    assert cluster.ready() == "ImageNotFound: on a: as it says"
    host.paused.add("pull")
    cluster.settle()
    assert cluster.ready() == "Pulling: a is pulling the image: 3 of 7 layers"
    assert (host.running, len(host.mesh.private.images)) == (before, 2)

    cluster.want("other", image=None)
    assert cluster.settle("other") == "a"
    cluster.want(**spec, command=[command])
    cluster.settle()
    assert cluster.records["web"].instances.keys() == before.keys()


def test_a_node_that_cannot_pull_holds_up_no_other():
    cluster = ModelCluster()
    cluster.hosts["a"].pull_failure = "DiskFull"
    cluster.want(replicas=3)
    assert cluster.settle() == "bc"
    assert cluster.ready().startswith("DiskFull: on a")


def test_a_host_with_no_usable_engine_is_passed_over_while_another_would_do():
    cluster = ModelCluster()
    for host in cluster.hosts.values():
        host.pull_failure = "EngineUnusable"
    cluster.want()
    assert cluster.settle() == ""
    assert cluster.ready().startswith("EngineUnusable")
    cluster.hosts["b"].pull_failure = None
    assert cluster.settle() == "b"
    assert cluster.ready().startswith("Available")


def test_a_login_is_on_a_host_only_while_it_pulls_and_its_loss_stops_nothing():
    def logins():
        return [image.login for image in host.mesh.private.images.values()]

    cluster = ModelCluster("a")
    host = cluster.hosts["a"]
    cluster.set_secret("login", **LOGIN)
    cluster.want(imagePullSecret="login")
    cluster.step()
    assert logins() == ["hunter2"]
    cluster.settle()
    assert logins() == [None]
    host.images.clear()
    cluster.step()
    assert logins() == ["hunter2"]

    cluster.secrets.clear()
    cluster.want(imagePullSecret="login", command=["two"])
    cluster.settle()
    assert (cluster.commands(), cluster.ready()[:9]) == (["two"], "Available")
    cluster.want(imagePullSecret="login", image="private")
    cluster.settle()
    assert cluster.ready().startswith("SecretUnavailable: the Secret login does not exist")


def test_progress_changes_no_record_or_view_and_only_one_hosts_changes_the_status():
    def stored():
        return dict(cluster.records), [cluster.views.of(node).patch_from(None) for node in "abc"]

    cluster = ModelCluster()
    cluster.want(replicas=3)
    for node in "bc":
        cluster.hosts[node].paused.add("pull")
    assert cluster.settle() == "a"
    before, status = stored(), cluster.status()
    for node, shown in (("c", False), ("b", True)):
        cluster.hosts[node].progress = "4 of 7 layers"
        cluster.step(0)
        cluster.step(0)
        assert (stored(), cluster.status() != status) == (before, shown)
