"""Has a release store one sample of each format: `python -m tests.support.samples COMMIT`."""

import json
import lzma
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from nodemesh.lab.operator_pod import NAMESPACE
from tests.support import released_cluster, releases
from tests.support.waiting import eventually

_FOLDERS = ("etc/nodemesh", "var/lib/nodemesh", "run/nodemesh")
_LEFT_OUT = (
    *("log", "log.1", "applied"),
    *("etcd", "ingress", "mtls", "bgp", "resolv.conf"),  # These have their engines' formats.
    *("quorum-*", "site-*"),  # All certificate folders have the same format.
)


def _begin_changes(cluster):
    """Some fields are stored only while a leave is owed, or a change is under way."""
    team, leaver = cluster.team, cluster.rack.bare("leaver")
    cluster.start(leaver, cluster.command("token", "create", "--node", "leaver"))
    team.add_node("leaver")
    team.wait_node("leaver", "Converged")
    leaver.power_off()
    team.delete("nodes", "leaver")
    team.wait_cluster("Active", pendingLeaves=["leaver"])
    slow = {"revision": "2", "apply": ["/bin/sleep", "50"]}
    team.patch("hostdeployments", "release", {"spec": slow})
    team.wait("hostdeployments", "release", inFlight=["app-1"])
    team.edit_cluster(network={"mtu": 1360})
    eventually(lambda: "trial" in json.dumps(_objects(cluster)["cluster"]))


def _objects(cluster):
    """What the API server holds, in lists named for their format."""
    team, found = cluster.team, {}
    kinds = "nodemesh,configmaps,secrets"
    for namespace in (team.namespace, NAMESPACE):
        listed = team.kube.kubectl("get", kinds, "--namespace", namespace, "--output=json")
        for body in json.loads(listed.stdout)["items"]:
            labels, name = body["metadata"].get("labels", {}), body["metadata"]["name"]
            if "nodemesh.io/record" in labels:
                group = labels["nodemesh.io/record"]
            elif body.get("type", "").startswith("nodemesh.io/"):
                group = body["type"].removeprefix("nodemesh.io/")
            elif name in ("nodemesh-authority", "nodemesh-gateway", "mesh-state"):
                group = name
            elif body["apiVersion"] != "v1":
                group = "resources"
            else:
                continue
            body["metadata"].pop("annotations", None)  # They repeat the spec.
            found.setdefault(group, []).append(body)
    return found


def _copy_host(machine, folder):
    root = Path(f"/proc/{machine.init.pid}/root")
    for top in _FOLDERS:
        for file in (root / top).rglob("*"):
            path = file.relative_to(root)
            left_out = any(Path(part).match(glob) for part in path.parts for glob in _LEFT_OUT)
            if file.is_file() and file.stat().st_size and not left_out:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / path)


def write_samples(commit, scratch):
    samples = scratch / "samples"
    (samples / "kubernetes").mkdir(parents=True)
    with released_cluster.built(commit, scratch) as cluster:
        a, _, _, app = cluster.members
        cluster.command("quorum", "snapshot", "mesh", scratch / "snapshot.db")
        _begin_changes(cluster)
        for group, bodies in _objects(cluster).items():
            (samples / f"kubernetes/{group}.json").write_text(json.dumps(bodies, indent=1) + "\n")
        for machine in (a, app):
            _copy_host(machine, samples / machine.name)
        a.power_off()
        (samples / "quorum").mkdir()
        with tarfile.open(samples / "quorum/data.tar.xz", "w:xz") as archive:
            archive.add(a.state / "quorum/etcd", "etcd")
    snapshot = (scratch / "snapshot.db").read_bytes()
    (samples / "quorum/snapshot.db.xz").write_bytes(lzma.compress(snapshot))
    shutil.move(samples, releases.FOLDER / commit)


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    if (releases.FOLDER / release / "samples").exists():
        sys.exit(f"{release} has its samples already, and they must stay as it wrote them")
    with tempfile.TemporaryDirectory() as folder:
        write_samples(release, Path(folder))
