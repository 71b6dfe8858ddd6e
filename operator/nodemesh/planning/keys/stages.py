"""The stages by which any of a cluster's keys is replaced, and when one gives way to the next.

All hosts trust the new key, then all use it, and then all refuse the old one. Hosts that are one
stage apart understand each other, so a stage ends only when every host has it.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.keys import KeyName, Keys, KeyStage
from nodemesh.api.node import ROTATE_ANNOTATION
from nodemesh.protocol.codec import Value

_NEXT = dict(zip(KeyStage, [*KeyStage][1:] + [KeyStage.STABLE], strict=True))
# A program that has just read its files gets this long to finish its handshake.
_SHORTEST_OVERLAP = timedelta(seconds=2)
_FOR_OUTSIDE_CLIENTS = timedelta(hours=24)


class Rotation(Value):
    """The recorded progress of one key."""

    generation: int = 1
    stage: KeyStage = KeyStage.STABLE
    since: datetime | None = None
    revision: int = 0  # The first one that has this stage.
    reached: datetime | None = None  # When every host was first seen to have this stage.
    made_in: int = 0  # The first revision that has the newest key.
    requested: bool = False  # A user has asked for a rotation that has not begun.


def requested_keys(annotations: Mapping[str, str], handled: Mapping[str, str]) -> set[KeyName]:
    """The keys for which an annotation has a new value."""
    new = {name for name, value in requests_in(annotations).items() if handled.get(name) != value}
    return {key for key in KeyName if new & {key.annotation, ROTATE_ANNOTATION}}


def requests_in(annotations: Mapping[str, str]) -> dict[str, str]:
    names = (ROTATE_ANNOTATION, *(key.annotation for key in KeyName))
    return {name: annotations[name] for name in names if name in annotations}


def is_exposed(key: KeyName, rotation: Rotation, last_removal: int | None) -> bool:
    """Whether a host that was removed may know this key. Hosts never hold an authority's."""
    return key is KeyName.GOSSIP and last_removal is not None and last_removal >= rotation.made_in


def overlap(key: KeyName, stage: KeyStage, spec: Keys, *, outside_clients: bool) -> timedelta:
    """How long a stage lasts after every host has it, for programs that cannot be observed."""
    if stage in (KeyStage.STABLE, KeyStage.RETIRING):
        return timedelta(0)
    if spec.overlap and key in (KeyName.WORKLOADS, KeyName.QUORUM_CLIENTS):
        return spec.overlap
    if outside_clients and (key, stage) == (KeyName.WORKLOADS, KeyStage.TRUSTING):
        return _FOR_OUTSIDE_CLIENTS
    return _SHORTEST_OVERLAP


def advance(rotation: Rotation, pause: timedelta, next_revision: int, now: datetime) -> Rotation:
    """Call this when no host is waited for, and a rotation is under way or due."""
    if now < (reached := rotation.reached or now) + pause:
        return replace(rotation, reached=reached)
    if rotation.stage is KeyStage.STABLE:
        rotation = Rotation(rotation.generation + 1, made_in=next_revision)
    stage = _NEXT[rotation.stage]
    return replace(rotation, stage=stage, since=now, revision=next_revision, reached=None)
