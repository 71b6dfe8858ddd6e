"""What the kinds with a finalizer share. kopf adds the finalizer, and removes it."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import kopf

from nodemesh.api.base import LEAVE_FINALIZER, TIMER_FINALIZER, Key
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.kube.cache import Cache, R
from nodemesh.kube.client import ApiError

CLAIM_SECONDS = 10
_RETRY_SECONDS = 5


async def is_claimed(cache: Cache[R], resource: R) -> bool:
    """Whether the object has our finalizer, before which nothing may be recorded for it.

    If kopf has not added it in CLAIM_SECONDS, we try, since kopf does not report a refusal. The
    second finalizer that earlier releases put on a NodeCluster comes off here.
    """
    finalizers, now = resource.metadata.finalizers, datetime.now(UTC)
    age = abs((now - (resource.metadata.creation_timestamp or now)).total_seconds())
    if LEAVE_FINALIZER not in finalizers and age < CLAIM_SECONDS:
        return False
    others = [name for name in finalizers if name not in (LEAVE_FINALIZER, TIMER_FINALIZER)]
    await cache.set_finalizers(resource, [*others, LEAVE_FINALIZER])
    return True


async def finalize(
    cache: Cache[R], loop: ReconcileLoop, key: Key, record: Callable[[R], Awaitable[float | None]]
) -> None:
    """Record a deletion. `record` may return the seconds after which to call it again."""
    while (resource := cache.get(key)) and resource.deleting:
        try:
            async with loop.lock(key):
                wait = await record(resource)
        except ApiError as error:
            raise kopf.TemporaryError(str(error), delay=_RETRY_SECONDS) from None
        if wait is None:
            return
        await asyncio.sleep(min(wait, 0.5))  # It may end sooner.
