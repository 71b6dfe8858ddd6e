"""How often and where it runs, how it is checked, and what happens when it ends."""

import re

from nodemesh.compose.parts.program import duration
from nodemesh.compose.reading import values
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import Project
from nodemesh.compose.service import Json, Service
from nodemesh.errors import some

_DOCKER_SECONDS, _DOCKER_RETRIES = 30, 3  # Docker's defaults for a health check.
# Docker never restarts an unhealthy container, so a check may never have been tuned for that.
_RESTART_AFTER_SECONDS = 300
_JOB_RETRIES = 10
_COMPLETED = "service_completed_successfully"
_CONSTRAINT = re.compile(r"node\.(?:hostname|labels\.([^\s=!]+))\s*==\s*(\S+)")
_STRATEGIES = {"stop-first": "Recreate", "start-first": "RollingUpdate"}


def one_shot_services(project: Project) -> set[str]:
    """Those that are meant to end, and so become NodeJobs."""
    awaited, needed = set[str](), set[str]()
    for node in project.services.values():
        for name, dependency in node["depends_on"].items():
            (awaited if dependency["condition"].text == _COMPLETED else needed).add(name)

    def ends(name: str, node: Node) -> bool:
        serves = name in needed or any(key in node for key in ("ports", "expose", "healthcheck"))
        is_script = "command" in node or "entrypoint" in node
        runs_once = node["restart"].text == "no" and is_script and not serves
        return runs_once or node["deploy"]["mode"].text == "replicated-job"

    return awaited | {name for name, node in project.services.items() if ends(name, node)}


def _test(test: Node) -> list[str] | None:
    if not isinstance(test.value, list):
        return ["/bin/sh", "-c", test.text] if test.text else None
    kind, *words = [entry.text for entry in test.entries()] or ["NONE"]
    if kind not in ("CMD", "CMD-SHELL", "NONE") or (kind != "NONE" and not words):
        raise test.error("must be a string, [NONE], or a command after CMD or CMD-SHELL")
    return {"CMD": words, "CMD-SHELL": ["/bin/sh", "-c", *words]}.get(kind)


def _health(service: Service) -> None:
    if not (check := service.node["healthcheck"]):
        return
    command = _test(check["test"])
    if check["disable"].boolean() or not command:
        why = "an image's own check is not run, and an instance with a TCP port must accept there"
        service.notes.leave_out(check, f"{why}; give a `test` to have it checked in another way")
        return
    interval, timeout, start = (
        values.seconds(check[key]) if check[key] else 0
        for key in ("interval", "timeout", "start_period")
    )
    interval = interval or _DOCKER_SECONDS
    retries = (values.integer(check["retries"]) if check["retries"] else 0) or _DOCKER_RETRIES
    timing = {"interval": duration(interval), "timeout": duration(timeout or _DOCKER_SECONDS)}
    if service.put(check, healthCheck={"command": command, **timing}):
        service.put(check["retries"], healthCheck={"failureThreshold": retries})
        if start:
            service.put(check["start_period"], healthCheck={"startPeriod": duration(start)})
        patience = max(_RESTART_AFTER_SECONDS, interval * (retries + 1))
        service.put(check, healthCheck={"restartAfter": duration(patience)})
        if start:  # Without it, an instance that was never healthy is left to run.
            service.notes.add(
                check["start_period"],
                f"unlike in Docker, a start that takes {duration(patience)} longer than this is "
                "ended and begun again; remove `startPeriod` if a recovery may take that long",
            )


def _replicas(service: Service) -> None:
    deploy = service.node["deploy"]
    counts = [node for node in (service.node["scale"], deploy["replicas"]) if node]
    if len(set(map(values.integer, counts))) > 1:
        raise counts[0].error("differs from deploy.replicas; keep one of the two")
    count = values.integer(counts[0]) if counts else 1
    if count != 1 and service.put(counts[0], replicas=count) and count:
        service.notes.add(counts[0], f"each replica gets its own node, so it needs {count} nodes")
    if (mode := deploy["mode"]).text == "global":
        service.spec["everyNode"] = True
    elif mode.text not in ("", "replicated"):
        service.notes.leave_out(mode, "write a HostDeployment to run something once on each node")


def _placement(service: Service) -> None:
    selector: Json = {}
    constraints = service.node["deploy"]["placement"]["constraints"]
    for entry in constraints.entries():
        if not (found := _CONSTRAINT.fullmatch(entry.text.strip())):
            service.notes.leave_out(entry, "select nodes by name, pool or label in `placement`")
        elif found[1]:
            selector.setdefault("matchLabels", {})[found[1]] = found[2]
        else:
            selector["nodes"] = [found[2].lower()]
    if selector:
        service.put(constraints, placement=selector)


def _strategy(service: Service) -> None:
    """It must come after the volumes."""
    order = service.node["deploy"]["update_config"]["order"]
    if order and order.text not in _STRATEGIES:
        raise order.error("must be stop-first or start-first")
    if service.writable_volumes:
        service.spec["strategy"] = "Recreate"
        if order.text == "start-first":
            service.notes.leave_out(order, "a volume never has two writers, so the old one stops")
    elif order:
        service.put(order, strategy=_STRATEGIES[order.text])


def _restart(service: Service) -> None:
    for node in (service.node["restart"], service.node["deploy"]["restart_policy"]["condition"]):
        if node.text not in ("", "always", "unless-stopped", "any"):
            advice = "if it is meant to end, set `deploy.mode: replicated-job` to get a NodeJob"
            service.notes.leave_out(node, f"a NodeService restarts after every exit; {advice}")


def _retries(service: Service) -> None:
    restart, policy = service.node["restart"], service.node["deploy"]["restart_policy"]
    kind, _, most = (restart.text or policy["condition"].text).partition(":")
    limit = restart.holding(most) if most else policy["max_attempts"]
    if kind in ("always", "unless-stopped", "any"):
        service.notes.leave_out(restart or policy, "a NodeJob that has succeeded is not run again")
    if limit:
        service.put(limit, retries=values.integer(limit))
    elif kind == "on-failure" or service.node["depends_on"].children:
        service.spec["retries"] = _JOB_RETRIES


def _dependencies(service: Service) -> None:
    node, known = service.node["depends_on"], service.shared.project.root["services"]
    awaited, others = list[str](), list[str]()
    for name, dependency in node.items():
        if dependency["required"].boolean(default=True) and not known[name]:
            raise dependency.error(f"there is no service {name}")
        (awaited if dependency["condition"].text == _COMPLETED else others).append(name)
    if awaited:
        advice = "if it must come first, make its command this service's `beforeRollout`"
        service.notes.add(node, f"it does not wait for the NodeJob {some(awaited)}; {advice}")
    if others:
        advice = "have it retry its connections, or exit when they fail"
        service.notes.add(node, f"it does not wait for {some(others)}; {advice}")


def convert(service: Service) -> None:
    _placement(service)
    _dependencies(service)
    if service.is_job:
        _retries(service)
        retries = service.spec.get("retries", 0)
        service.notes.add(
            service.node,
            "seems meant to end, so it is a NodeJob: it runs once for each change of its spec, for "
            f"at most an hour (`timeout`), with {retries} more attempts if it fails (`retries`)",
        )
    else:
        _replicas(service)
        _health(service)
        _restart(service)
        _strategy(service)
