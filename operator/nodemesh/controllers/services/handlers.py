"""kopf's handlers for NodeServices."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import kopf

from nodemesh.api.base import GROUP, VERSION, Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.service import NodeService
from nodemesh.controllers.runtime import departures, finalizers
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.runtime.watches import is_in, key_of
from nodemesh.controllers.services.reconciler import ServiceReconciler
from nodemesh.kube.client import ApiError

_SECRETS_EVERY = 5


def register(
    registry: kopf.OperatorRegistry,
    store: Store,
    services: ServiceReconciler,
    replan: Callable[[Key], None],
) -> None:
    @kopf.daemon(GROUP, VERSION, NodeService.plural, when=is_in(store.services), registry=registry)
    async def reconcile(meta: kopf.Meta, **_: Any) -> None:
        await services.loop.run_daemon(key_of(meta), meta["uid"])

    @kopf.on.delete(GROUP, VERSION, NodeService.plural, registry=registry)
    async def remove(meta: kopf.Meta, **_: Any) -> None:
        record = partial(departures.remove_service, store)
        await finalizers.finalize(store.services, services.loop, key_of(meta), record)

    @kopf.timer(GROUP, VERSION, NodeCluster.plural, interval=_SECRETS_EVERY, registry=registry)
    async def poll_secrets(meta: kopf.Meta, **_: Any) -> None:
        with contextlib.suppress(ApiError):  # What was last read stays in use.
            if await store.secrets.refresh(key_of(meta)):
                replan(key_of(meta))
