"""Who holds a cluster's certificates now, and who did before."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.planning.core.records import HolderRecord, Membership
from nodemesh.protocol import codec
from nodemesh.protocol.holders import Revoked

MAX_REVOKED = 10_000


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
    older_members: str = ""
    older_removed: bool = False
    unnamed_refused: bool = False

    def revoked(self, *authorities: str) -> Revoked:
        """What those who trust these authorities must refuse."""
        former = (h for h, r in self.former.items() if set(r.authorities) & set(authorities))
        listed = heapq.nlargest(MAX_REVOKED, former, key=lambda h: (self.former[h].expires, h))
        return Revoked(tuple(sorted(listed)), self.unnamed_refused)

    @property
    def unlisted(self) -> int:
        """How many former holders may be missing from a list. They are the first to expire."""
        return max(0, len(self.former) - MAX_REVOKED)
