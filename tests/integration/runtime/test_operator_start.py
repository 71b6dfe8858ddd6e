"""The operator under the manifests in deploy/, and what stops it at start."""

import json
import os
import pwd
import socket
from pathlib import Path

import pytest

from nodemesh.errors import NodemeshError
from nodemesh.lab import operator_pod
from nodemesh.lab.operator_pod import NAMESPACE
from nodemesh.pki import certificates
from nodemesh.pki.authority import Authority
from tests.support.project import DEPLOY, free_port, kustomize, only
from tests.support.team import nodemesh, one_line_error


def refusal(kubeconfig, *flags):
    listen = ["--bind=127.0.0.1", f"--metrics-port={free_port()}", f"--gateway-port={free_port()}"]
    return one_line_error(nodemesh("operator", "--kubeconfig", kubeconfig, *listen, *flags))


@pytest.mark.parametrize("overlay", sorted((DEPLOY / "overlays").iterdir()), ids=lambda p: p.name)
def test_the_api_server_accepts_each_overlay_with_no_warning(lab, kube, overlay):
    for name in ("team-a", "team-b"):
        if not kube.call("GET", "namespaces", name=name):
            kube.call("POST", "namespaces", body={"metadata": {"name": name}})
    apply = ["apply", "--server-side", "--dry-run=server", "--validate=strict"]
    assert kube.kubectl(*apply, "-k", overlay).stderr == ""


def test_it_leads_as_the_deployments_user_who_has_no_passwd_entry(lab, team):
    pod = only(kustomize(DEPLOY / "base"), "Deployment")["spec"]["template"]["spec"]
    user = pod["securityContext"]["runAsUser"]
    assert user not in [entry.pw_uid for entry in pwd.getpwall()]
    pid = lab.operator.process.pid
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {words[0]: words[1:] for words in map(str.split, lines)}
    assert status["Uid:"] == [str(user)] * 4
    assert (int(status["CapBnd:"][0], 16), status["NoNewPrivs:"]) == (0, ["1"])
    assert os.statvfs(f"/proc/{pid}/root").f_flag & os.ST_RDONLY
    team.simulated_mesh("a")
    assert lab.operator.process.pid == pid


def test_an_operator_for_some_namespaces_needs_no_right_in_the_others(lab, kube, teams, control):
    served, other = teams(), teams()
    overlay = kustomize(DEPLOY / "overlays/some-namespaces")
    assert "ClusterRoleBinding" not in [entry["kind"] for entry in overlay]
    settings = only(overlay, "ConfigMap")["data"]["NODEMESH_WATCH_NAMESPACE"]
    bindings = {o["metadata"]["namespace"]: o for o in overlay if o["kind"] == "RoleBinding"}
    assert bindings.keys() - {NAMESPACE} == set(settings.split(","))
    binding = json.dumps(bindings["team-a"]).replace("team-a", served.namespace)
    kube.kubectl("apply", "-f-", stdin=binding)
    control.stop_operator()
    try:
        kube.kubectl("delete", "clusterrolebinding", "nodemesh-operator")
        with pytest.raises(NodemeshError, match=r"may not .* in all namespaces.*--watch-namespace"):
            control.restart_operator()
        control.restart_operator(watch_namespace=served.namespace)
        other.add_cluster()
        served.simulated_mesh("a")
        with pytest.raises(NodemeshError, match="unknown"):
            other.agent("a")
        assert other.cluster() == {"observedGeneration": -1}
    finally:
        operator_pod.install(lab.control_plane)


def test_an_unusable_authority_stops_it_with_the_remedy(kube, team):
    flags = [f"--operator-namespace={team.namespace}", "--authority-secret=ours"]
    assert "does not exist; create it" in refusal(kube.kubeconfig, *flags)
    key = certificates.key_pem(certificates.new_key())
    data = {"tls.crt": Authority.create("ours").pem, "tls.key": key}
    secret = {"metadata": {"name": "ours"}, "stringData": data}
    kube.call("POST", "secrets", team.namespace, body=secret)
    assert "the key does not belong to the certificate" in refusal(kube.kubeconfig, *flags)
    team.patch("secrets", "ours", {"stringData": {"tls.crt": "nonsense"}})
    assert "put a CA certificate in tls.crt" in refusal(kube.kubeconfig, *flags)


def test_a_lost_authority_is_not_replaced_while_hosts_depend_on_it(kube, team):
    record = {"metadata": {"name": "a", "labels": {"nodemesh.io/record": "node"}}}
    kube.call("POST", "configmaps", team.namespace, body=record)
    error = refusal(kube.kubeconfig, f"--operator-namespace={team.namespace}")
    assert "restore it from a backup" in error
    assert team.list("secrets") == []


def test_bad_flags_stop_it_with_the_remedy(kube):
    assert "pass --kubeconfig" in refusal(Path("/nowhere"))
    assert "bare host name" in refusal(kube.kubeconfig, "--gateway-name=https://mesh.example.com")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = refusal(kube.kubeconfig, f"--metrics-port={port}")
    assert f"(process {os.getpid()}), for TCP on 127.0.0.1; choose another --metrics-port" in error


def test_the_holder_of_the_gateways_port_is_named(kube, team):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        alone = [f"--{role}-namespace={team.namespace}" for role in ("operator", "watch")]
        listen = ["--bind=127.0.0.1", f"--metrics-port={free_port()}", f"--gateway-port={port}"]
        done = nodemesh("operator", "--kubeconfig", kube.kubeconfig, *alone, *listen)
    assert done.returncode == 1
    assert f"(process {os.getpid()}), for TCP on 127.0.0.1; choose another --gateway" in done.stderr
