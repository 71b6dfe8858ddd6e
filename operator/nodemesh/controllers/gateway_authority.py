"""Keeps the gateway on the authority in its Secret, and brings every host up to date with it.

The operator never writes the Secret, which may be the user's. `nodemesh rotate gateway` does.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from itertools import islice

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError
from nodemesh.gateway.server import Gateway
from nodemesh.kube import authority as authority_store
from nodemesh.kube.authority import FORMAT_VERSION, GENERATED_SECRET, Progress
from nodemesh.kube.client import SECRETS, Api, ApiError
from nodemesh.kube.records import Records
from nodemesh.logs import ProblemLog
from nodemesh.pki.authority import Authority

log = logging.getLogger(__name__)

_IDLE_SECONDS, _ROTATING_SECONDS = 5, 1
_RECONNECTS_PER_ROUND = 50
# A host that cannot store a certificate is disturbed less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 120
_MAX_LISTED = 5000  # They must fit into a ConfigMap.


def _keeps_trusting(new: Authority, old: Authority) -> bool:
    kept = (one.key.public_key() for one in (new, new.predecessor) if one)
    return old.key.public_key() in kept


@dataclass
class AuthorityFollower:
    api: Api
    records: Records
    gateway: Gateway
    supplied: str | None
    url: str | None

    def __post_init__(self) -> None:
        self._secret = Key(self.api.namespace, self.supplied or GENERATED_SECRET)
        self._problems = ProblemLog(log)
        self._retries: dict[Key, tuple[float, float]] = {}  # When, and after what pause.

    @property
    def _rotating(self) -> bool:
        return bool(self.gateway.authority.successor or self.gateway.authority.predecessor)

    async def run(self) -> None:
        while True:
            try:
                problem = await self._follow_secret()
                behind = self._hosts_behind()
                self._reconnect(behind)
                await self._publish(behind if self._rotating else [], problem)
            except ApiError as error:
                problem = f"cannot follow the gateway's authority: {error}"
            if problem:
                self._problems.report(problem)
            else:
                self._problems.clear()
            await asyncio.sleep(_ROTATING_SECONDS if self._rotating else _IDLE_SECONDS)

    async def _follow_secret(self) -> str | None:
        """Return why the Secret is not followed, if it is not."""
        secret, old = await self.api.get(SECRETS, self._secret), self.gateway.authority
        try:
            new = authority_store.read(secret, self._secret)
            if not _keeps_trusting(new, old):
                raise NodemeshError(
                    f"the Secret {self._secret} no longer holds the authority in use, so it would "
                    "lock every host out at the operator's next start; put that authority back, "
                    "as tls.* or as previous.*"
                )
        except NodemeshError as error:
            return str(error)
        if authority_store.digest(new) != authority_store.digest(old):
            log.info("the gateway follows a change to the Secret %s", self._secret)
            self.gateway.use(new)
            self._retries.clear()
        return None

    def _hosts_behind(self) -> list[Key]:
        """After a restart, every host counts until it has connected."""
        nodes, seen = self.records.nodes, self.gateway.up_to_date
        behind = {key for key, r in nodes.items() if r.identity and seen.get(key) != r.identity}
        return [*behind, *(key for key in nodes.unreadable if nodes.get(key) is None)]

    def _reconnect(self, behind: list[Key]) -> None:
        """An agent asks for the authorities when it connects, and the next time proves it has."""
        now = time.monotonic()
        due = (key for key in behind if self._retries.get(key, (0, 0))[0] <= now)
        idle = (s for s in map(self.gateway.presence.session, due) if s and not s.busy)
        for session in islice(idle, _RECONNECTS_PER_ROUND):
            _, last = self._retries.get(session.key, (0, 0))
            pause = min(_LONGEST_PAUSE, 2 * last or _FIRST_PAUSE)
            self._retries[session.key] = now + pause, pause
            session.abort()

    async def _publish(self, behind: list[Key], problem: str | None) -> None:
        authority, reachable = self.gateway.authority, self.gateway.presence.reachable
        listed = sorted(behind)[:_MAX_LISTED]
        progress = Progress(
            FORMAT_VERSION,
            self.supplied,
            authority_store.digest(authority),
            problem,
            connected=tuple(str(key) for key in listed if reachable(key)),
            offline=tuple(str(key) for key in listed if not reachable(key)),
            unlisted=len(behind) - len(listed),
        )
        await authority_store.publish(self.api, authority, self.url)
        await authority_store.publish_progress(self.api, progress)
