"""Who holds a cluster's certificates now, and who did before."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.planning.core.records import HolderRecord, Membership
from nodemesh.protocol import codec
from nodemesh.protocol.holders import Revoked


def holder_of(node: str, member: Membership, identity: str | None) -> str:
    """It changes when another key enrolls under the name, and when the host joins again."""
    return codec.digest([member.mesh_id, node, member.joined, identity], 24)


def after_issue(
    record: HolderRecord, authority: str, now: datetime, lifetime: timedelta
) -> HolderRecord:
    """The end is put one lifetime late, so that most certificates need no write."""
    covered = record.expires and record.expires >= now + lifetime
    return replace(
        record,
        authorities=tuple(sorted({*record.authorities, authority})),
        expires=record.expires if covered else now + 2 * lifetime,
    )


@dataclass(frozen=True)
class Holders:
    current: Mapping[str, str] = field(default_factory=dict)  # By node.
    former: Mapping[str, HolderRecord] = field(default_factory=dict)  # By holder.
    unnamed_refused: bool = False

    def revoked(self, *authorities: str) -> Revoked:
        """What those who trust these authorities must refuse."""
        former = (h for h, r in self.former.items() if set(r.authorities) & set(authorities))
        return Revoked(tuple(sorted(former)), self.unnamed_refused)
