"""Taking a service's spec into its record, which is one ConfigMap and so holds at most 1 MiB."""

from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.service import RESTART_ANNOTATION, NodeService, NodeServiceSpec
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.services import volumes
from nodemesh.planning.services.limits import MAX_SPEC_BYTES, SHRINK
from nodemesh.planning.services.scheduling import version_of
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.images import image_key

# The rest of the MiB is left for the instances' marks during a rollout.
_MAX_RECORD_BYTES = 1_040_000
_INSTANCE_BYTES = 300


def present_version(service: NodeService) -> str:
    return version_of(service.spec, service.metadata.annotations.get(RESTART_ANNOTATION))


def pruned(record: ServiceRecord) -> ServiceRecord:
    """Drop the earlier versions that nothing runs or may go back to."""
    in_use = {record.version, *(placed.version for placed in record.instances.values())}
    in_use |= {record.fallback} if record.fallback else set()
    in_use |= {record.running_hook.version} if record.running_hook else set()
    images = {version: key for version, key in record.images.items() if version in in_use}
    return replace(
        record,
        versions={version: s for version, s in record.versions.items() if version in in_use},
        cleared=tuple(version for version in record.cleared if version in in_use),
        images=images,
        digests={key: digest for key, digest in record.digests.items() if key in images.values()},
    )


def with_version(
    record: ServiceRecord, name: str, spec: NodeServiceSpec, restart: str | None
) -> ServiceRecord:
    """Make the spec the present one. `restart` is the value of the restart annotation."""
    version = version_of(spec, restart)
    image = {version: image_key(name, spec.image, restart)} if spec.image else {}
    new = replace(
        volumes.with_mount_paths(record, spec),
        version=version,
        versions=record.versions | {version: spec.document()},
        images=record.images | image,
        deleting=False,
    )
    # Nodes that pull one image are not all to ask the registry for the next.
    same_image = new.images.get(version) == record.images.get(record.version)
    return pruned(new if same_image else replace(new, pulling=()))


def _growth(record: ServiceRecord, spec: NodeServiceSpec) -> int:
    """The bytes that new instances will add, and a run's own copy of `beforeRollout`."""
    asked = len(codec.encode(spec.before_rollout.document())) if spec.before_rollout else 0
    held = len(codec.encode(record.hook.spec)) if record.hook else 0
    return _INSTANCE_BYTES * max(spec.replicas - len(record.instances), 0) + max(asked - held, 0)


def with_spec(record: ServiceRecord, service: NodeService, now: datetime) -> ServiceRecord:
    """A spec for which there is no room gives only its `replicas`, so scaling down makes room."""
    spec, base = service.spec, record
    if record.cluster != spec.cluster:
        since = (service.metadata.creation_timestamp or now, now)
        base = replace(volumes.remains(record), cluster=spec.cluster, since=since)
    restart = service.metadata.annotations.get(RESTART_ANNOTATION)
    new = with_version(base, service.metadata.name, spec, restart)
    room = _MAX_RECORD_BYTES - _growth(new, spec)
    if len(codec.encode(new)) <= max(room, len(codec.encode(record))):
        return new
    if not base.version:
        return record
    scaled = record.versions[record.version] | {"replicas": spec.replicas}
    return replace(record, versions=record.versions | {record.version: scaled})


def holds_spec(record: ServiceRecord, service: NodeService) -> bool:
    spec = service.spec.document()
    return record.version == present_version(service) and record.versions[record.version] == spec


def too_large(record: ServiceRecord, service: NodeService) -> Problem:
    size, used = len(codec.encode(service.spec.document())), len(codec.encode(record))
    message = (
        f"the spec is not applied, since its {size:,} bytes and its instances do not fit in a "
        f"record of 1 MiB beside the {used:,} of what runs; keep it under {MAX_SPEC_BYTES:,} "
        f"({SHRINK}), or scale to 0 first"
    )
    return Problem("SpecTooLarge", message)
