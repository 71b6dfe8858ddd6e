"""Which nodes have a service's kept volumes. This part of its record outlives the service."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from msgspec.structs import replace

from nodemesh.api.program import ProgramSpec
from nodemesh.errors import some
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.protocol.report import Report

_ByNode = Mapping[str, tuple[str, ...]]


def _changed(
    volumes: _ByNode, node: str, added: Iterable[str] = (), removed: Iterable[str] = ()
) -> dict[str, tuple[str, ...]]:
    names = tuple(sorted({*volumes.get(node, ()), *added} - set(removed)))
    return {n: held for n, held in {**volumes, node: names}.items() if held}


def held(record: ServiceRecord) -> dict[str, set[str]]:
    """The volumes that each node has, or may have."""
    known, unconfirmed = record.volumes, record.unconfirmed_volumes
    return {n: {*known.get(n, ()), *unconfirmed.get(n, ())} for n in sorted(known | unconfirmed)}


def may_have(record: ServiceRecord, node: str, name: str) -> bool:
    return name in (*record.volumes.get(node, ()), *record.unconfirmed_volumes.get(node, ()))


def _with_tidy_order(record: ServiceRecord) -> ServiceRecord:
    holders = held(record)
    return replace(record, volume_order=tuple(n for n in record.volume_order if n in holders))


def _held_paths(record: ServiceRecord) -> dict[str, str]:
    names = set[str]().union(*held(record).values())
    return {name: path for name, path in record.mount_paths.items() if name in names}


def with_mount_paths(record: ServiceRecord, spec: ProgramSpec) -> ServiceRecord:
    present = {volume.name: volume.mount_path for volume in spec.volumes if volume.kept}
    return replace(record, mount_paths=_held_paths(record) | present)


def last_mounted_at(record: ServiceRecord, path: str) -> set[str]:
    """The existing volumes that were last mounted at this path, or above or below it."""
    return {
        name
        for name, other in _held_paths(record).items()
        if PurePosixPath(path).is_relative_to(other) or PurePosixPath(other).is_relative_to(path)
    }


def announcement(
    service: str, name: str, record: ServiceRecord, deleted: Mapping[str, ServiceRecord]
) -> tuple[str, bool]:
    """What to tell the user of a new volume, and whether its service may have been renamed."""
    text = f"the volume {service}/{name} is made, empty, and pins its instance to its node"
    path = record.mount_paths.get(name)
    left = [f"{n}/{v}" for n, r in deleted.items() if path for v in last_mounted_at(r, path)]
    if left:
        text += f"; it does not get the data of {some(sorted(left), 3)}, whose service is deleted"
    return text, bool(left)


def with_reported(record: ServiceRecord, node: str, names: Iterable[str]) -> ServiceRecord:
    """A volume that a host no longer reports stays on record, so that its loss is noticed."""
    names = tuple(names)
    return replace(
        record,
        volumes=_changed(record.volumes, node, added=names),
        unconfirmed_volumes=_changed(record.unconfirmed_volumes, node, removed=names),
    )


def observed(record: ServiceRecord, service: str, reports: Mapping[str, Report]) -> ServiceRecord:
    """Take in what the connected hosts have. One that never made its volume is released."""
    for node, report in reports.items():
        if not set(names := report.volumes.get(service, ())) <= set(record.volumes.get(node, ())):
            record = with_reported(record, node, names)
    users, unconfirmed = record.occupied_nodes, record.unconfirmed_volumes.items()
    pending = {node: names for node, names in unconfirmed if node in users or node not in reports}
    return _with_tidy_order(replace(record, unconfirmed_volumes=pending))


def with_unconfirmed(record: ServiceRecord, node: str, names: Iterable[str]) -> ServiceRecord:
    """Record a node before its host is told anything that makes these volumes."""
    new = set(names) - set(record.volumes.get(node, ()))
    return replace(record, unconfirmed_volumes=_changed(record.unconfirmed_volumes, node, new))


def with_imported(record: ServiceRecord, node: str, name: str) -> ServiceRecord:
    """The copy is no replica's own, so the user chooses if there are more copies than replicas."""
    order = tuple(other for other in record.volume_order if other != node)
    return replace(with_reported(record, node, [name]), volume_order=order)


def without_volume(record: ServiceRecord, node: str, name: str) -> ServiceRecord:
    record = replace(
        record,
        volumes=_changed(record.volumes, node, removed=[name]),
        unconfirmed_volumes=_changed(record.unconfirmed_volumes, node, removed=[name]),
    )
    return replace(_with_tidy_order(record), mount_paths=_held_paths(record))


def remains(record: ServiceRecord) -> ServiceRecord:
    """What is left of a record when its service or its cluster is deleted."""
    return ServiceRecord(
        volumes=record.volumes,
        unconfirmed_volumes=record.unconfirmed_volumes,
        volume_order=record.volume_order,
        mount_paths=_held_paths(record),
    )
