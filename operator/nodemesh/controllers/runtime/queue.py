"""A work queue: one reconciliation at a time for each key, and keys never wait for each other."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable

from nodemesh import metrics
from nodemesh.api.base import Key
from nodemesh.kube.client import ApiError, ConflictError, NotFoundError

log = logging.getLogger(__name__)

_FIRST_RETRY = 0.05
_LAST_RETRY = 30


class WorkQueue:
    """`reconcile` may return the seconds after which it wants to run again.

    Requests that arrive while it runs, or within `rest` seconds after, fold into one.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[Key], Awaitable[float | None]],
        tasks: asyncio.TaskGroup,
        rest: Callable[[Key], float] = lambda _: 0,
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._tasks = tasks
        self._rest = rest
        self._wanted: set[Key] = set()
        self._running: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: Counter[Key] = Counter()
        self._closed = False

    def add(self, key: Key) -> None:
        self._wanted.add(key)
        if key not in self._running and not self._closed:
            self._running.add(key)
            self._tasks.create_task(self._work(key))

    def close(self) -> None:
        self._closed = True

    async def _work(self, key: Key) -> None:
        while key in self._wanted:
            self._wanted.remove(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            if (delay := await self._attempt(key)) is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(self._rest(key))
        self._running.remove(key)

    async def _attempt(self, key: Key) -> float | None:
        try:
            delay = await self._reconcile(key)
        except (ConflictError, NotFoundError):
            pass  # The object changed under us; the watch is about to say how.
        except ApiError as error:
            metrics.RECONCILE_ERRORS.labels(self._name).inc()
            log.warning("%s %s: %s", self._name, key, error)
        except Exception:  # One object's trouble must not stop the others.
            metrics.RECONCILE_ERRORS.labels(self._name).inc()
            log.exception("%s %s: reconciliation failed", self._name, key)
        else:
            del self._failures[key]
            return delay
        self._failures[key] += 1
        return min(_LAST_RETRY, _FIRST_RETRY * 2.0 ** min(self._failures[key], 16))
