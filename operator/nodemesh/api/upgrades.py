"""The part of a NodeCluster that has agents follow the operator's release."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import Model
from nodemesh.api.deployment import HostFailure
from nodemesh.api.rules import Rule
from nodemesh.api.values import Duration

AGENTS_UP_TO_DATE = "AgentsUpToDate"  # A NodeCluster's condition.
AGENT_UP_TO_DATE = "AgentUpToDate"  # A Node's.


class AgentUpgrades(Model):
    """If present, hosts that run with `--allow upgrades` follow the operator's release."""

    max_unavailable: Annotated[int, Field(ge=1, le=100, strict=True)] = 1
    """How many hosts are upgraded at once, after the first has succeeded alone."""
    timeout: Annotated[
        Duration,
        Rule(
            "duration(self) >= duration('20s') && duration(self) <= duration('1h')",
            lambda timeout: timedelta(seconds=20) <= timeout <= timedelta(hours=1),
            "must be from 20s to 1h",
        ),
    ] = timedelta(minutes=5)
    """How long a new agent has to start, connect and converge, before its host takes it back."""


class UpgradePhase(StrEnum):
    COMPLETE = "Complete"
    PROGRESSING = "Progressing"
    WAITING = "Waiting"
    HALTED = "Halted"


class AgentUpgradesStatus(Model):
    """How far the hosts have followed the operator's release."""

    phase: UpgradePhase
    """Where the rollout stands. The condition `AgentsUpToDate` says why."""
    release: str | None = None
    """The version of the operator's bundles; absent if it has none."""
    upgraded: int
    """Hosts that run that release."""
    pending: int
    """Hosts that are still to be upgraded, with those in flight and those that failed."""
    skipped: int
    """Hosts that do not follow it. Each Node's condition `AgentUpToDate` says why."""
    summary: str
    """`upgraded` out of the hosts that follow the release, as in `2/3`."""
    in_flight: tuple[str, ...] | None = None
    """The hosts that are being upgraded."""
    failures: tuple[HostFailure, ...] | None = None
    """The failures that halt the rollout; the first 20."""
