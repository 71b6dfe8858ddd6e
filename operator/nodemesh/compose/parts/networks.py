"""A service's other names, and the firewall rules that stand for the project's networks."""

from collections import defaultdict
from collections.abc import Iterator

from nodemesh.compose import naming
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import Project
from nodemesh.compose.service import Json, Service

_MODES = {
    "host": "an instance has its own network; list what it listens on under `ports`",
    "none": "no rule names it, but it can still connect to the internet; nodemesh cannot stop that",
}


def _defined(project: Project, node: Node, name: str) -> str:
    if name != "default" and name not in project.root["networks"]:
        raise node.error(f"there is no network {name}; declare it under `networks` at the top")
    return name


def _joined(project: Project, node: Node) -> list[str]:
    networks = node["networks"].items()
    return [_defined(project, each, name) for name, each in networks] or ["default"]


def _networks(service: Service) -> list[str]:
    project, mode = service.shared.project, service.node["network_mode"]
    if mode.text in ("", "bridge", "default"):
        return _joined(project, service.node)
    other = project.services.get(mode.text.removeprefix("service:")) if ":" in mode.text else None
    shared = "instances share no network; have it use the other's name in place of localhost"
    service.notes.leave_out(mode, _MODES.get(mode.text, shared))
    if other:
        return _joined(project, other)
    return [] if mode.text == "none" else ["default"]


def _wanted_names(services: list[Service]) -> Iterator[tuple[Service, Node, str]]:
    """Each name that is to lead to a service, with the services' own first."""
    by_key = {service.key: service for service in services}
    yield from ((service, service.node, service.key) for service in services if not service.is_job)
    for service in services:
        for link in service.node["links"].entries():
            target, _, alias = link.required.partition(":")
            if target not in by_key or by_key[target].is_job:
                service.notes.leave_out(link, f"no NodeService was made of {target}")
            elif alias:
                yield by_key[target], link, alias
        if not service.is_job:
            node = service.node
            aliases = (e for _, net in node["networks"].items() for e in net["aliases"].entries())
            for entry in (node["container_name"], node["hostname"], *aliases):
                if entry.text:
                    yield service, entry, entry.text
            if node["hostname"].text:
                result = "is a name for it in DNS, but not what `hostname` prints inside"
                service.notes.add(node["hostname"], f"{result}; set it in the program's settings")


def add_aliases(services: list[Service]) -> None:
    owners = {service.name: service for service in services if not service.is_job}
    for service, origin, name in _wanted_names(services):
        alias = name.lower().rstrip(".")
        if (owner := owners.get(alias)) is None:
            if not service.room("aliases") or service.refusal({"aliases": [alias]}):
                rule = "a service has up to 16 aliases, of up to 63 letters, digits, -, _ and ."
                service.notes.add(origin, f"this name will not resolve, since {rule}; change it")
            else:
                service.spec.setdefault("aliases", []).append(alias)
                owners[alias] = service
                if "." in alias:
                    result = f"hides the public name {alias} from every instance of the cluster"
                    service.notes.add(origin, f"{result}; remove the alias if one needs that")
        elif owner is not service:
            why = f"{alias} leads to {owner.key}, since a name has one meaning in the whole cluster"
            service.notes.add(origin, f"{why}; choose another")


def _note_settings(project: Project, network: Node) -> None:
    if network["driver"].text not in ("", "bridge", "overlay"):
        project.notes.leave_out(network["driver"], "instances get no LAN address; publish ports")
    if network["internal"].boolean():
        why = "its services can still connect to the internet; block that outside nodemesh"
        project.notes.leave_out(network["internal"], why)
    external = network["external"]
    if external.children or external.boolean():
        why = "its rule names only this project's services; add the others to that rule"
        project.notes.leave_out(external, why)


def rules(services: list[Service]) -> list[Json]:
    """As on a Docker network, the members of one may reach each other on every port."""
    project, members = services[0].shared.project, defaultdict[str, list[Service]](list)
    for service in services:
        for network in _networks(service):
            members[network].append(service)
    for name, definition in project.root["networks"].items():
        if name in members:
            _note_settings(project, definition)
        else:
            project.notes.leave_out(definition, "no imported service is in it")
    found: dict[str, Json] = {}
    for network, joined in members.items():
        serving = [service.name for service in joined if not service.is_job]
        jobs = [service.name for service in joined if service.is_job]
        if serving and (len(joined) > 1 or joined[0].has_many):
            name = naming.unique(naming.prefix(project.name) + network, found)
            sources = {"services": serving} | ({"jobs": jobs} if jobs else {})
            found[name] = {"name": name, "from": sources, "to": {"services": serving}}
    return list(found.values())
