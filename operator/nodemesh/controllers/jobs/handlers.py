"""kopf's handlers for NodeJobs."""

from functools import partial
from typing import Any

import kopf

from nodemesh.api.base import GROUP, VERSION
from nodemesh.api.job import NodeJob
from nodemesh.controllers.jobs.reconciler import JobReconciler
from nodemesh.controllers.runtime import departures, finalizers
from nodemesh.controllers.runtime.store import Store
from nodemesh.controllers.runtime.watches import is_in, key_of


def register(registry: kopf.OperatorRegistry, store: Store, jobs: JobReconciler) -> None:
    @kopf.daemon(GROUP, VERSION, NodeJob.plural, when=is_in(store.jobs), registry=registry)
    async def reconcile(meta: kopf.Meta, **_: Any) -> None:
        await jobs.loop.run_daemon(key_of(meta), meta["uid"])

    @kopf.on.delete(GROUP, VERSION, NodeJob.plural, registry=registry)
    async def remove(meta: kopf.Meta, **_: Any) -> None:
        record = partial(departures.remove_job, store)
        await finalizers.finalize(store.jobs, jobs.loop, key_of(meta), record)
