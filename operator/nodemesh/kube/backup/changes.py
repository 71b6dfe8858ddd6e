"""What a restore would write, replace and delete. It does no I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nodemesh.kube.authority import GENERATED_SECRET, has_replaced
from nodemesh.kube.backup.archive import Backup
from nodemesh.kube.backup.contents import Stored, name_of, table_of
from nodemesh.kube.client import CONFIG_MAPS, SECRETS, Body, Kind
from nodemesh.kube.records import RECORD_FILE
from nodemesh.protocol import codec


class Change(NamedTuple):
    kind: Kind
    name: str
    old: Body | None
    new: Body | None


@dataclass(frozen=True)
class _Outline:
    """As much of any record as a restore needs, also of a later release's."""

    namespace: str = ""
    name: str = ""
    record: dict[str, Any] = field(default_factory=dict)


def _outlines(records: Iterable[Body], table: str) -> dict[str, _Outline | None]:
    """None stands for one that cannot be read."""

    def outline(body: Body) -> _Outline | None:
        try:
            return codec.decode(body.get("data", {}).get(RECORD_FILE, ""), _Outline)
        except codec.MalformedError:
            return None

    return {name_of(body): outline(body) for body in records if table_of(body) == table}


def has_hosts(records: Iterable[Body]) -> bool:
    """Until a host enrolls, no host has heard of anything that an operator stored."""
    nodes = _outlines(records, "node").values()
    return any(node is None or node.record.get("identity") for node in nodes)


def _content(body: Body | None) -> object:
    return body and (body.get("data"), body.get("binaryData"))


def _later_members(backup: dict[str, Body], stored: Stored) -> list[str]:
    """The records of nodes that joined a cluster of the backup after it was taken.

    Their addresses may be another node's in the backup. The operator makes these records again.
    """
    outlines = _outlines(backup.values(), "cluster").values()
    clusters = {(cluster.namespace, cluster.name) for cluster in outlines if cluster}
    return [
        name
        for name, node in _outlines(stored.records.values(), "node").items()
        if node and name not in backup
        if (node.namespace, node.record.get("membership", {}).get("cluster")) in clusters
    ]


def keeps_other_authority(backup: Backup, stored: Stored) -> bool:
    """An authority that the user supplies is theirs, and hosts no longer trust a rotated one."""
    name = name_of(backup.authority)
    present = stored.secrets.get(name, backup.authority)
    stays = name != GENERATED_SECRET or has_replaced(present, backup.authority)
    return stays and _content(present) != _content(backup.authority)


def to_keys(backup: Backup, stored: Stored) -> list[Change]:
    """The authority comes first."""
    kept = keeps_other_authority(backup, stored)
    keys = backup.keyrings if kept else (backup.authority, *backup.keyrings)
    changes = (Change(SECRETS, name_of(key), stored.secrets.get(name_of(key)), key) for key in keys)
    return [change for change in changes if _content(change.old) != _content(change.new)]


def _marked(body: Body | None) -> Body | None:
    """A service's record, marked so that the operator compares it with the hosts before use."""
    if body is None or table_of(body) != "service":
        return body
    try:
        stored = codec.decode(body["data"][RECORD_FILE], dict[str, Any])
        record = stored["record"]
        record.setdefault("restored", codec.digest(record["versions"][record["version"]]))
    except (codec.MalformedError, KeyError, TypeError):  # It holds only volumes, or is damaged.
        return body
    return body | {"data": {RECORD_FILE: codec.encode(stored).decode()}}


def to_records(backup: Backup, stored: Stored) -> list[Change]:
    records = {name_of(record): record for record in backup.records}
    changes = (
        Change(CONFIG_MAPS, name, stored.records.get(name), _marked(records.get(name)))
        for name in (*records, *_later_members(records, stored))
    )
    return [change for change in changes if _content(_marked(change.old)) != _content(change.new)]
