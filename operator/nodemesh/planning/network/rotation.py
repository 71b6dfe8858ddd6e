"""When a node's WireGuard key gives way to the successor that its host has announced."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.planning.core.records import Membership
from nodemesh.protocol.report import Report


def rotate(
    members: Mapping[str, Membership],
    reports: Mapping[str, Report],
    requests: Mapping[str, str | None],
    every: timedelta | None,
    now: datetime,
) -> tuple[dict[str, Membership], datetime | None]:
    """Return the members, and when the next key falls due. `reports` are of connected hosts."""
    result, deadlines = dict(members), []
    unheard = {name for name, member in members.items() if member.addresses} - reports.keys()
    held = {member.public_key for member in members.values()}
    for name, report in reports.items():
        member, request = members.get(name), requests.get(name)
        if member is None or report.keys[:1] != (member.public_key,) or len(report.keys) < 2:
            continue
        due = member.key_since + every if every and member.key_since else None
        if member.key_since is None:
            result[name] = replace(member, key_since=now, rotation_request=request)
        elif request in (None, member.rotation_request) and not (due and due <= now):
            deadlines += [due] if due else []
        # An interface has one key, so a live peer that cannot be told would be cut off.
        elif (
            report.liveness
            and unheard <= set(report.liveness.missing)
            and report.keys[1] not in held
        ):
            result[name] = replace(
                member, public_key=report.keys[1], key_since=now, rotation_request=request
            )
        else:
            deadlines.append(now + timedelta(seconds=5))
    return result, min(deadlines, default=None)
