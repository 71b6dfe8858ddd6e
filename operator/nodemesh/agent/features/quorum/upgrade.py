"""What must hold before a member stops, for new flags or a newer etcd."""

import time

from nodemesh.agent.features.quorum import etcd_programs
from nodemesh.agent.features.quorum.data import DataFolder
from nodemesh.agent.features.quorum.etcd import Etcd, StatusClient
from nodemesh.agent.features.quorum.etcd_programs import Program
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line

CLOSE_ENOUGH = 100  # Entries by which a member may trail, and still count as caught up.
_BACKUP_TIMEOUT = 100
_AFTER_FAILED_BACKUP = 60


async def check_others(client: StatusClient) -> None:
    """The operator's view may be seconds old, so ask every other member now."""
    mine = await client.raft(client.etcd.address)
    others = [peer for peer in await client.members() if peer.id != mine.id]
    if others and mine.lead in (mine.id, "0"):
        raise HostError("the leader has changed since the restart was planned")
    for peer in others:
        theirs = await client.raft(peer.address) if peer.address else None
        follows = theirs and (theirs.id, theirs.lead) == (peer.id, mine.lead)
        if not (theirs and follows and theirs.commit >= mine.commit - CLOSE_ENOUGH):
            raise HostError(f"the member at {peer.address} has yet to catch up")


class UpgradeBackup:
    """The snapshot before an upgrade. After a failure it holds the upgrade back for a while."""

    def __init__(self, etcd: Etcd, disk: DataFolder) -> None:
        self._etcd, self._disk = etcd, disk
        self._failure, self._next_attempt = "", 0.0

    def obstacle(self, program: Program, running: str | None) -> str:
        if running is None or not program.is_newer_than(running):
            return ""
        failure = self._failure if time.monotonic() < self._next_attempt else ""
        return one_line(etcd_programs.upgrade_obstacle(program, running) or failure, 400)

    async def save(self, program: Program) -> None:
        """A newer series changes the data for good, so a snapshot is the only way back."""
        try:
            path = self._disk.backup_before(program.version.rpartition(".")[0])
            await self._etcd.control("snapshot", "save", str(path), timeout=_BACKUP_TIMEOUT)
        except (HostError, OSError) as error:
            self._failure = f"cannot save a snapshot first: {error}"
            self._next_attempt = time.monotonic() + _AFTER_FAILED_BACKUP
            raise HostError(self._failure) from None
