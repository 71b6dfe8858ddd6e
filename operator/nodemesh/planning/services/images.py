"""Which digest each version's image has, and which hosts pull it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.core.views import Views
from nodemesh.planning.services import program
from nodemesh.planning.services.capacity import runs_containers
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.protocol.images import ImageState
from nodemesh.protocol.report import Report


def state_on(report: Report | None, record: ServiceRecord, version: str) -> ImageState:
    key = record.images.get(version, "")
    return report.images.get(key, ImageState()) if report else ImageState()


def digest_of(record: ServiceRecord, version: str) -> str | None:
    return record.digests.get(record.images.get(version, ""))


def is_on(report: Report | None, record: ServiceRecord, version: str) -> bool:
    """Whether the host has what the version runs. A program of the host needs no image."""
    if version not in record.images:
        return True
    digest = digest_of(record, version)
    return digest is not None and state_on(report, record, version).digest == digest


def observed(record: ServiceRecord, hosts: Hosts) -> ServiceRecord:
    """Record the first digest that a host reports for each image, and who has lost one."""
    digests = dict(record.digests)
    for node in (*(placed.node for placed in record.instances.values()), *record.pulling):
        report = hosts[node].report if node in hosts else None
        for version, key in record.images.items():
            if digest := state_on(report, record, version).digest:
                digests.setdefault(key, digest)
    record = replace(record, digests=digests)
    missing = {
        placed.node
        for placed in record.instances.values()
        if placed.assigned
        and (report := hosts[placed.node].report)
        and not is_on(report, record, placed.version)
    }
    return replace(record, missing_images=tuple(sorted(missing)))


def pullers(record: ServiceRecord, hosts: Hosts, nodes: Sequence[str]) -> tuple[str, ...]:
    """Those of the nodes that are to pull the present image now.

    One of them asks the registry what the tag means. For as long as it fails, the next asks too.
    """
    if record.version not in record.images:
        return ()
    able = [node for node in nodes if runs_containers(hosts[node].member)]
    if digest_of(record, record.version):
        placed = {p.node for p in record.instances.values() if p.version == record.version}
        return tuple(sorted(set(able) - placed))
    asking = []
    for node in sorted(able, key=lambda node: node not in record.pulling):
        if report := hosts[node].report:
            asking.append(node)
            if not state_on(report, record, record.version).failure:
                break
    return tuple(sorted({*asking, *(node for node in able if node in record.pulling)}))


def add_to_views(
    views: Views, record: ServiceRecord, specs: Mapping[str, NodeServiceSpec], secrets: Secrets
) -> None:
    """A host keeps the image of each version that it runs, so that a restart needs no registry.

    It stores its view, so it has the login only for as long as it may have to pull.
    """
    waiting = {placed.node for placed in record.instances.values() if placed.waiting}
    pulling = {*record.pulling, *record.missing_images, *waiting}
    nodes = defaultdict(set, {record.version: set(record.pulling)})
    for placed in record.instances.values():
        if not placed.waiting or digest_of(record, placed.version):
            nodes[placed.version].add(placed.node)
    if hook := record.running_hook:
        nodes[hook.version].add(hook.node)
    if record.fallback:
        nodes[record.fallback].update(waiting)
    # Versions may share an image. The present one comes last, so that its pull Secret is used.
    users: defaultdict[str, set[str]] = defaultdict(set)
    for version in sorted(record.images, key=lambda version: version == record.version):
        key = record.images[version]
        users[key] |= nodes[version]
        image, _ = program.image(specs[version], secrets, record.digests.get(key))
        views.add(f"private/images/{key}", image, users[key] & pulling)
        views.add(f"private/images/{key}", replace(image, login=None), users[key] - pulling)


def with_digest(image: str, digest: str | None) -> str | None:
    """An image's name as a status shows it, once its digest is known."""
    return f"{image.partition('@')[0]}@{digest}" if digest else None
