"""The hosts of a cluster that something has taken, or that are still recovering."""

from datetime import datetime
from enum import StrEnum

from nodemesh.protocol.codec import Value

# A host's other duties, which are listed beside its services. No service has a dot in its name.
QUORUM, INGRESS = "nodemesh.quorum", "nodemesh.ingress"


class Stage(StrEnum):
    FINISHING_JOBS = "finishingJobs"  # No new run starts, and its instances still serve.
    DRAINING = "draining"
    WORKING = "working"  # It may go down at any moment.
    RECOVERING = "recovering"


class Disruption(Value):
    owner: str  # In words that fit a sentence, such as "the deployment os".
    stage: Stage
    drain: bool = False
    # What was healthy on the host and has yet to come back, each with the time since which it is.
    awaited: dict[str, datetime | None] = {}

    @property
    def preparing(self) -> bool:
        return self.stage in (Stage.FINISHING_JOBS, Stage.DRAINING)

    @property
    def excludes_jobs(self) -> bool:
        return self.drain and self.stage is not Stage.RECOVERING

    @property
    def excludes_instances(self) -> bool:
        return self.drain and self.stage in (Stage.DRAINING, Stage.WORKING)


class DisruptionRecord(Value):
    hosts: dict[str, Disruption] = {}

    @property
    def stages(self) -> dict[str, Stage]:
        return {node: disruption.stage for node, disruption in self.hosts.items()}
