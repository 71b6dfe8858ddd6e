"""Finds what the names in `doctor --from` and `--to` stand for."""

import contextlib
from collections.abc import Set
from dataclasses import dataclass
from ipaddress import IPv4Address

from nodemesh.errors import NodemeshError, some
from nodemesh.planning.core.desired import Desired
from nodemesh.protocol.diagnosis import Connection, Verdict
from nodemesh.protocol.directory import Directory, End


@dataclass(frozen=True)
class Destination:
    """What `--to` names. With only `name`, it is nothing that the mesh knows."""

    service: str | None = None
    end: End | None = None
    name: str | None = None  # The caller looks this up, and its answer says what is tried.


def serving(directory: Directory, service: str) -> list[End]:
    """Its instances, less those that are on their way out, and the jobs that share its rules."""
    listed = directory.mesh.services[service].instances
    ends = directory.instances(service)
    return [end for end in ends if end.instance and not listed[end.instance].retiring]


def first_host(desired: Desired, name: str, asked: Connection) -> str:
    """A host of the caller, from whose view the names and addresses are read."""
    if asked.source_kind != "service":
        return desired.members[name].via or name
    service = desired.views.of("").get(f"services/{name}")
    if not (service and service.instances):
        raise NodemeshError(f"{name} has no instance to try from; see `nodemesh status`")
    return str(min(instance.node for instance in service.instances.values()))


def callers(directory: Directory, name: str, asked: Connection) -> list[End]:
    if asked.source_kind != "service":
        return [directory.node(name)]
    everyone = directory.instances(name)
    if asked.instance is None:
        return serving(directory, name) or everyone
    if chosen := [end for end in everyone if end.instance == asked.instance]:
        return chosen
    listed = some([f"{end.instance} on {end.node}" for end in everyone])
    raise NodemeshError(f"{name} has no instance {asked.instance}; it has {listed}")


def _service_called(directory: Directory, name: str) -> str | None:
    """By its own name or an alias, with or without the domain."""
    mesh = directory.mesh
    short = name.removesuffix(".").removesuffix(mesh.names.service(""))
    aliased = (service for service, naming in mesh.naming.items() if short in naming.aliases)
    return short if short in mesh.services else next(aliased, None)


def destination(directory: Directory, caller: End, asked: Connection) -> Destination:
    """Instances know nodes and services by their short names, so they look those up too."""
    mesh, name, kind = directory.mesh, asked.to, asked.target_kind
    if kind is None and name not in mesh.members:  # A node may be named like an address.
        with contextlib.suppress(ValueError):
            return Destination(end=directory.of(IPv4Address(name)))
    if kind and name not in (mesh.members if kind == "node" else mesh.services):
        raise NodemeshError(f"the cluster of {caller.name} has no {kind} {name} yet")
    # As in an instance's search domains, a service comes first for a service.
    prefers_service = kind == "service" or (kind is None and caller.service is not None)
    if name in mesh.members and not (prefers_service and name in mesh.services):
        full_name = mesh.names.node(name) if caller.contained else None
        return Destination(end=directory.node(name), name=full_name)
    if name in mesh.services and not caller.contained:
        return Destination(name)
    return Destination(_service_called(directory, name), name=name)


def ambiguities(
    directory: Directory, source: str, asked: Connection, to: Destination
) -> list[Verdict]:
    sides = (
        ("--from", source, asked.source_kind, "node"),
        ("--to", asked.to, asked.target_kind, "service" if to.service else "node"),
    )
    return [
        Verdict(
            source,
            "name",
            "note",
            f"{name} names both a node and a service, and {flag} is taken as the {taken_as}",
            f"write node/{name} or service/{name}",
        )
        for flag, name, kind, taken_as in sides
        if kind is None and name in directory.mesh.members and name in directory.mesh.services
    ]


def other_callers(directory: Directory, caller: End, to: Destination) -> list[Verdict]:
    """A node's connection is easily mistaken for that of the instances on it."""
    services = [
        name
        for name, service in sorted(directory.mesh.services.items())
        if not (caller.service or service.external or name == to.service)
        if any(end.node == caller.node for end in serving(directory, name))
    ]
    if not services:
        return []
    message = f"this is the host's own connection, and says nothing of {some(services, 4)} on it"
    return [Verdict(caller.name, "caller", "note", message, f"for that, pass --from {services[0]}")]


def whole_services(directory: Directory, to: Destination, targets: Set[End]) -> set[str]:
    """The services that were asked about by name, or by the address of every instance."""
    reached = {end.service: serving(directory, end.service) for end in targets if end.service}
    return {
        service
        for service, instances in reached.items()
        if service == to.service or (instances and targets >= set(instances))
    }


def at(directory: Directory, asked: Destination, address: IPv4Address) -> End:
    """An external service's instance has the address of its node."""
    instances = serving(directory, asked.service) if asked.service else []
    return next((end for end in instances if end.address == address), None) or directory.of(address)
