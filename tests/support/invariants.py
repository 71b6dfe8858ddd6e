"""What must hold for every status that the operator ever writes."""

from collections import defaultdict
from itertools import pairwise

FOLLOWS_A_GAP = "followsAGap"  # Marks a version before which others may have gone unseen.


def conditions(resource):
    return {entry["type"]: entry for entry in resource["status"].get("conditions", [])}


def holds(resource, kind):
    return conditions(resource).get(kind, {}).get("status") == "True"


def _check_any(resource):
    status, found = resource["status"], conditions(resource)
    assert status["observedGeneration"] <= resource["metadata"]["generation"]
    assert "Ready" in found
    for entry in found.values():
        assert entry["observedGeneration"] == status["observedGeneration"]
        assert entry["reason"].isalnum()
        assert entry["message"]
        assert entry["message"].isprintable()
    abnormal = [kind for kind in ("Reconciling", "Stalled") if kind in found]
    assert all(holds(resource, kind) for kind in abnormal), "present only while true"
    assert len(abnormal) + holds(resource, "Ready") <= 1


def _check_node(node):
    status, found = node["status"], conditions(node)
    if "phase" not in status:
        assert (list(found), found["Ready"]["reason"]) == (["Ready"], "External")
        return
    phase, reachable = status["phase"], holds(node, "Reachable")
    subsystems = {kind: c["status"] for kind, c in found.items() if kind.endswith("Ready")}
    del subsystems["Ready"]
    unassigned = found["Ready"]["reason"] == "Unassigned"
    assert holds(node, "Ready") == ((phase == "Converged" and reachable) or unassigned)
    assert ("pendingLeave" in status) == (phase == "Leaving")
    assert ("attempts" in status) == ("nextAttemptTime" in status) == ("failedAttempt" in status)
    if phase != "Leaving":
        assert ("error" in status) == (phase == "Error")
    if phase == "Converged":
        assert "DiscoveryReady" in subsystems
        assert {"address", "workloadCIDR", "publicKey", "appliedRevision"} <= status.keys()
        # These depend on other hosts, so convergence does not need them.
        shared = ("BGPReady", "QuorumMemberReady", "ExitRouteReady", "StandbyReady")
        own = {value for kind, value in subsystems.items() if kind not in shared}
        assert own == {"True" if reachable else "Unknown"}
    if not reachable:
        assert set(subsystems.values()) <= {"Unknown"}, "health that nobody observed"


def _check_service(service):
    if conditions(service)["Ready"]["reason"] == "ClusterStalled":
        assert not service["status"].keys() & {"instances", "readyReplicas"}
        return
    status, instances = service["status"], service["status"]["instances"]
    assert status["replicas"] == len(instances)
    assert status["readyReplicas"] == sum(instance["ready"] for instance in instances)
    assert all(instance["ready"] != ("message" in instance) for instance in instances)
    if holds(service, "Ready"):
        assert all(instance["ready"] and instance["updated"] for instance in instances)
        assert len({instance["node"] for instance in instances}) == len(instances)
        if status["observedGeneration"] == service["metadata"]["generation"]:
            assert "external" in service["spec"] or len(instances) >= service["spec"]["replicas"]


def _check_job(job):
    status, found = job["status"], conditions(job)
    runs = status.get("history", [])
    assert len(runs) <= 10
    assert all(("finishTime" in run) != (run["phase"] == "Running") for run in runs)
    running = [run for run in runs if run["phase"] == "Running"]
    assert running in ([], runs[:1]), "only the newest run may be under way"
    assert bool(running) == (status["phase"] == "Running")
    assert all(run.get("exitStatus") == 0 for run in runs if run["phase"] == "Succeeded")
    assert all(run["message"] for run in runs if run["phase"] == "Failed")
    assert ("OnSchedule" in found) == ("nextScheduleTime" in status)
    if holds(job, "Ready"):
        ended = runs[len(running) :]
        assert not ended or ended[0]["phase"] == "Succeeded", "a failing job is not ready"
        assert holds(job, "OnSchedule") or status["phase"] == "Succeeded"


def _check_cluster(cluster):
    status = cluster["status"]
    if "phase" not in status:
        assert holds(cluster, "Stalled")
        return
    phase, nodes = status["phase"], status["nodes"]
    assert max(nodes["converged"], nodes["reachable"]) <= nodes["total"]
    assert (phase == "Active") == (0 < nodes["converged"] == nodes["total"])
    assert phase == "Active" or not holds(cluster, "Ready")
    assert holds(cluster, "NodesReachable") == (nodes["reachable"] == nodes["total"])
    if quorum := status.get("quorum"):
        assert holds(cluster, "QuorumReady") or not holds(cluster, "Ready")
        assert not holds(cluster, "QuorumReady") or quorum["leader"] in quorum["voters"]
        assert not set(quorum["voters"]) & set(quorum["learners"])
    if phase in ("Pending", "Error"):
        assert nodes["converged"] == 0
    if phase == "Degraded":
        assert nodes["converged"] > 0


def _check_transition(before, after):
    old, new = before["status"], after["status"]
    assert old["observedGeneration"] <= new["observedGeneration"]
    assert old.get("desiredRevision", 0) <= new.get("desiredRevision", 0)
    if "quorum" in old and "quorum" in new:
        assert old["quorum"]["membershipVersion"] <= new["quorum"]["membershipVersion"]
    if "address" in old and "address" in new and old.get("meshID") == new.get("meshID"):
        assert (old["address"], old["workloadCIDR"]) == (new["address"], new["workloadCIDR"])
    for kind, entry in conditions(after).items():
        earlier = conditions(before).get(kind)
        if earlier and earlier["status"] == entry["status"] and FOLLOWS_A_GAP not in after:
            assert earlier["lastTransitionTime"] == entry["lastTransitionTime"]


_BY_KIND = {
    "Node": _check_node,
    "NodeCluster": _check_cluster,
    "NodeService": _check_service,
    "NodeJob": _check_job,
}


def check(versions):
    by_uid = defaultdict(list)
    for resource in versions:
        if resource["status"]["observedGeneration"] != -1:
            by_uid[resource["metadata"]["uid"]].append(resource)
    for history in by_uid.values():
        for resource in history:
            try:
                _check_any(resource)
                _BY_KIND.get(resource["kind"], lambda _: None)(resource)
            except AssertionError as error:
                error.add_note(f"in {resource['metadata']['name']}: {resource['status']}")
                raise
        for before, after in pairwise(history):
            _check_transition(before, after)
