"""An upgrade of the agent, as one host carries it out."""

from typing import Annotated, Literal

from msgspec import Meta

from nodemesh.protocol.bundles import Archive
from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import Text, Word

DEFAULT_TIMEOUT = 300

Stage = Literal[
    "fetching",  # The old agent downloads and verifies the bundle.
    "trying",  # The new agent is on trial.
    "done",  # It started, connected and converged, and is kept.
    "failed",  # The bundle was refused or did not fit on the disk, and nothing was changed.
    "rolledBack",  # The new agent failed its trial, and the old one runs again.
    "interrupted",  # The old agent runs, through no fault of the release. A new order may succeed.
]


class UpgradeOrder(Value):
    """Tells a host to fetch a bundle from the gateway, and to switch to it."""

    id: Word  # A host carries out an order once. Another attempt needs another id.
    version: Word
    bundle: Archive  # The base archive for the host's architecture.
    # The seconds that the new agent has to start, connect and converge.
    timeout: Annotated[int, Meta(ge=1, le=24 * 3600)] = DEFAULT_TIMEOUT


class Attempt(Value):
    """A host's progress with the last order that it accepted."""

    id: Word
    version: Word
    bundle: Word  # The `short_hash` of the order's archive.
    stage: Stage
    message: Text = ""  # The cause, in one line, if the attempt ended and is not done.
    output: Text = ""  # The last lines that the new agent wrote, if it was rolled back.

    @property
    def running(self) -> bool:
        return self.stage in ("fetching", "trying")


class UpgradeState(Value):
    # These two describe the bundle that the agent runs from, if it runs from one.
    architecture: Word | None = None
    bundle: Word | None = None  # The `short_hash` of its base archive.
    obstacle: Text = ""  # Why this host cannot upgrade itself, and the remedy.
    attempt: Attempt | None = None
