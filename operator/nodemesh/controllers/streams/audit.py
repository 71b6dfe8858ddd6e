"""The record of a stream, in the operator's log and in Events on its service."""

import logging
from datetime import UTC, datetime

from nodemesh.api.base import API_VERSION
from nodemesh.api.service import NodeService
from nodemesh.api.stream import NodeStream
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError, one_line
from nodemesh.kube.client import EVENTS, ApiError

log = logging.getLogger(__name__)


class Audit:
    """It writes each Event itself, since `Events` merges similar ones and drops a flood."""

    def __init__(self, store: Store, stream: NodeStream, description: str) -> None:
        self._store, self._stream, self._description = store, stream, description

    async def started(self) -> None:
        try:
            await self._record("Started", self._description)
        except ApiError as error:
            raise NodemeshError(f"nothing is done, since it cannot be recorded: {error}") from None

    async def ended(self, ending: str) -> None:
        try:
            await self._record("Ended", f"{self._description}: {ending}")
        except ApiError as error:
            log.warning("the end of the stream %s has no Event: %s", self._stream.key, error)

    async def _record(self, stage: str, text: str) -> None:
        spec, kind = self._stream.spec, NodeService.__name__
        key, reason = self._stream.key.sibling(spec.service), f"{spec.action}{stage}"
        message = one_line(f"{text} (stream {self._stream.metadata.name})")
        fields = {"kind": kind, "object": str(key), "reason": reason}
        log.info("%s %s: %s: %s", kind, key, reason, message, extra=fields)

        service = self._store.services.get(key)  # A volume outlives its service.
        uid = {"uid": service.metadata.uid} if service else {}
        now = datetime.now(UTC).isoformat(timespec="seconds")
        event = {
            "metadata": {"namespace": key.namespace, "generateName": f"{key.name}-"},
            "involvedObject": {"apiVersion": API_VERSION, "kind": kind, **key._asdict(), **uid},
            "type": "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "nodemesh"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self._store.api.create(EVENTS, event)
        if service:
            self._store.events.note(service, reason, message)
