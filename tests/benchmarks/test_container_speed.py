"""Starting and replacing containers, beside the bare `podman run` and beside a Deployment."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import pytest

from nodemesh.lab.containers.engines import REGISTRY
from nodemesh.lab.lab import Lab, install_for
from nodemesh.lab.site import Feature
from tests.benchmarks.clock import MB, SAMPLES
from tests.benchmarks.figures import hold, record
from tests.support.invariants import conditions
from tests.support.janitor import janitor
from tests.support.programs import open_to_nodes
from tests.support.team import CLUSTER, Team, manifest
from tests.support.waiting import eventually

IMAGE = f"{REGISTRY}/busybox"
# The trap lets it end at once as process 1 of a Pod too.
SERVER = ["sh", "-c", "trap exit TERM; httpd -p 8080 -h /etc; sleep 9999 & wait"]
REPLICAS, DRAIN_SECONDS, CROWD = 3, 1, 10

_BARE_RUN = """
import socket, subprocess, sys, time
address, began = sys.argv[1], time.monotonic()
run = ["podman", "run", "--detach", "--name=bare", *sys.argv[2:]]
subprocess.run(run, check=True, capture_output=True)
while socket.socket().connect_ex((address, 8080)) and time.monotonic() < began + 30:
    time.sleep(0.002)
print(time.monotonic() - began)
subprocess.run(["podman", "rm", "--force", "--time=0", "bare"], check=True, capture_output=True)
"""


@pytest.fixture(scope="session")
def lab():
    lab = Lab(Path(tempfile.mkdtemp(prefix="nodemesh-lab-")))
    install_for([Feature.KUBELET], print)
    with janitor(lab.folder):
        lab.up(hosts=0, progress=print, features=[Feature.KUBELET])
        yield lab


@pytest.fixture
def team(kube, gateway_url, tmp_path):
    return Team(kube, None, gateway_url, tmp_path)


def service(name, replicas, version=0, **more):
    spec = {"cluster": CLUSTER, "image": IMAGE, "command": SERVER, "replicas": replicas}
    spec |= {"ports": [{"name": "http", "port": 8080}], "drainTime": f"{DRAIN_SECONDS}s"}
    spec |= {"env": [{"name": "VERSION", "value": str(version)}]}
    return manifest("NodeService", name, spec | more)


def deployment(name, replicas, version=0):
    container = {"name": "web", "image": IMAGE, "imagePullPolicy": "IfNotPresent"}
    container |= {"command": SERVER, "env": [{"name": "VERSION", "value": str(version)}]}
    container |= {"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}}
    labels = {"app": name}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def is_rolled_out(resource):
    status, wanted = resource.get("status", {}), resource["spec"]["replicas"]
    if resource["kind"] == "Deployment":
        done = all(
            status.get(f) == wanted for f in ("replicas", "updatedReplicas", "readyReplicas")
        )
    else:
        done = conditions(resource).get("Ready", {}).get("status") == "True"
    return done and status.get("observedGeneration") == resource["metadata"]["generation"]


def apply(team, body):
    """The seconds from starting `kubectl apply` until a watch shows the object rolled out."""
    kube, plural = team.kube, f"{body['kind'].lower()}s"
    server = kube.url("nodeservices").partition("/apis/")[0]
    url = f"{server}/apis/{body['apiVersion']}/namespaces/{team.namespace}/{plural}"
    version = kube.session().get(url).json()["metadata"]["resourceVersion"]
    query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 120}
    query |= {"fieldSelector": f"metadata.name={body['metadata']['name']}"}
    with kube.session().get(url, params=query, stream=True) as watch:
        began = time.monotonic()
        applied = json.loads(team.kubectl("apply", "-f-", "-ojson", stdin=json.dumps(body)).stdout)
        for line in watch.iter_lines(chunk_size=None):
            seen = json.loads(line)["object"]
            current = seen["metadata"]["generation"] == applied["metadata"]["generation"]
            if current and is_rolled_out(seen):
                return time.monotonic() - began
    raise AssertionError(f"{plural} did not roll out: {seen}")


def test_starting_and_replacing(team, rack, registry):
    names = [f"new-{number}" for number in range(SAMPLES)]
    a, *_ = rack.mesh("abc", firewall=open_to_nodes(*names))
    plain = rack.bare("plain")
    plain.run("podman", "pull", IMAGE)

    def bare_run(address, network):
        return float(plain.python(_BARE_RUN, address, network, IMAGE, *SERVER).stdout)

    for body in (service("web", REPLICAS), deployment("web", REPLICAS)):  # These bring the image.
        apply(team, body)

    def sample(number):
        name = names[number]
        start = apply(team, service(name, 1))
        (instance,) = team.get("nodeservices", name)["status"]["instances"]
        assert "localhost" in a.fetch(f"http://{instance['address']}:8080/hosts")
        return {
            "start_seconds": start,
            "podman_run_seconds": bare_run("10.88.0.9", "--ip=10.88.0.9"),
            "podman_run_in_host_network_seconds": bare_run("127.0.0.1", "--network=host"),
            "update_seconds": apply(team, service("web", REPLICAS, number + 1)) - DRAIN_SECONDS,
            "deployment_start_seconds": apply(team, deployment(name, 1)),
            "deployment_update_seconds": apply(team, deployment("web", REPLICAS, number + 1)),
        }

    samples = [sample(number) for number in range(SAMPLES)]
    figures = {name: median(each[name] for each in samples) for name in samples[0]}
    figures["target_seconds"] = target = 1 + 2 * figures["podman_run_seconds"]
    record("containers", figures)
    hold(figures, start_seconds=target, update_seconds=target)


def _memory_beside_programs(machine):
    """Of every process on the host but the instances' own. Shared pages count once."""
    roots = [psutil.Process(machine.init.pid), psutil.Process(machine.agent.pid)]
    processes = {each for root in roots for each in (root, *root.children(recursive=True))}
    return sum(p.memory_full_info().pss for p in processes if p.name() != "sleep") / MB


@pytest.mark.parametrize("kind", ["container", "host program"])
def test_what_an_instance_costs(team, rack, registry, kind):
    (a,) = rack.mesh("a")
    spec = {"command": ["sleep", "9999"], **({"image": IMAGE} if kind == "container" else {})}

    def memory_with(names):
        for name in names:
            team.add_service(name, **spec)
        for name in names:
            team.wait_service(name, timeout=120)
        eventually(lambda: a.run("pgrep", "podman", check=False).returncode == 1)
        return _memory_beside_programs(a)

    one = memory_with(["first"])
    figures = {"mb": (memory_with([f"idle-{n}" for n in range(CROWD)]) - one) / CROWD}
    record(f"one more {kind}", figures)
    hold(figures, mb=5)
