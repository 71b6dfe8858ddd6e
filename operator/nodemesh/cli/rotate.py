"""`nodemesh rotate`."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from nodemesh.cli import kubectl, options
from nodemesh.errors import NodemeshError, one_line
from nodemesh.key_names import KeyName

if TYPE_CHECKING:
    from nodemesh.api.base import Resource
    from nodemesh.kube.client import Api

app = typer.Typer(no_args_is_help=True, help="Replace a key, with no outage.")

_POLL = 0.5
_UNFINISHED = (
    "the rotation has not ended yet, and goes on without this command; see the condition "
    "KeyRotationPending, and check that the operator runs"
)
Wait = Annotated[bool, typer.Option(help="Show the progress until the old key is retired.")]


async def _annotate(api: "Api", resource: "Resource", annotations: list[str]) -> None:
    from nodemesh.kube.client import Kind

    stamps = dict.fromkeys(annotations, datetime.now(UTC).isoformat())
    await api.patch(Kind.of(type(resource)), resource.key, {"metadata": {"annotations": stamps}})
    await kubectl.warn_if_stale(api)


async def follow(
    look: Callable[[], Awaitable[tuple[list[str], bool]]], timeout: timedelta, unfinished: str
) -> None:
    """`look` returns lines that describe the present state, and whether the rotation has ended."""
    shown: list[str] = []
    deadline = datetime.now(UTC) + timeout
    while True:
        lines, done = await look()
        for line in (line for line in lines if line not in shown):
            print(one_line(line), flush=True)
        if done:
            return
        if datetime.now(UTC) > deadline:
            raise NodemeshError(unfinished)
        shown = lines
        await asyncio.sleep(_POLL)


@app.command("cluster")
@kubectl.command
async def rotate_cluster(
    kube: kubectl.Flags,
    cluster: options.Cluster = None,
    key: Annotated[
        list[KeyName] | None,
        typer.Option(help="Rotate only this key. Repeatable. Default: all four."),
    ] = None,
    wait: Wait = True,
    timeout: timedelta = options.duration("30m", "How long to wait."),
) -> None:
    """Rotate a cluster's certificate authorities and gossip key."""
    from nodemesh.api.cluster import NodeCluster
    from nodemesh.api.keys import KeyStage, rotation_annotation
    from nodemesh.kube import requests

    names = [name for name in KeyName if not key or name in key]

    async def look() -> tuple[list[str], bool]:
        now = (await requests.fetch(api, NodeCluster, found.metadata.name)).status.keys or {}
        lines, finished = [], 0
        for name in (name for name in names if name in now):
            status, stable = now[name], now[name].stage is KeyStage.STABLE
            if stable and not status.queued and status.generation > before[name].generation:
                lines.append(f"{name}: rotated, and now at generation {status.generation}")
                finished += 1
            elif status.message:
                lines.append(f"{name}: {status.progress}: {status.message}")
        return lines, finished == len(names)

    async with kube.connect() as api:
        found = await requests.choose_cluster(api, cluster)
        if found.spec.suspend:
            raise NodemeshError(f"{found.key} is suspended; set spec.suspend to false first")
        if not (before := found.status.keys or {}):
            raise NodemeshError(
                f"the status of {found.key} lists no keys; check that the cluster is not Stalled, "
                "and that the operator runs and is of this release"
            )
        await _annotate(api, found, [rotation_annotation(name) for name in names])
        print(f"asked {found.key} to rotate: {', '.join(names)}", flush=True)
        if wait:
            await follow(look, timeout, _UNFINISHED)


@app.command("node")
@kubectl.command
async def rotate_node(
    kube: kubectl.Flags,
    name: Annotated[str, typer.Argument(help="A Node.")],
    wait: Wait = True,
    timeout: timedelta = options.duration("5m", "How long to wait."),
) -> None:
    """Rotate a host's WireGuard key."""
    from nodemesh.api.keys import KEY_ROTATION_PENDING
    from nodemesh.api.node import ROTATE_ANNOTATION, Node
    from nodemesh.kube import requests

    async def look() -> tuple[list[str], bool]:
        status = (await requests.fetch(api, Node, name)).status
        if status.public_key not in (None, found.status.public_key) and status.holds("Ready"):
            return [f"{name}: rotated, and its public key is now {status.public_key}"], True
        pending = status.condition(KEY_ROTATION_PENDING)
        return [f"{name}: {pending.message}"] if pending else [], False

    async with kube.connect() as api:
        found = await requests.fetch(api, Node, name)
        if found.spec.external:
            raise NodemeshError(f"{found.key} has no agent; change its spec.external.publicKey")
        if found.status.public_key is None:
            raise NodemeshError(f"{found.key} has no key yet; wait until its host has joined")
        await _annotate(api, found, [ROTATE_ANNOTATION])
        print(f"asked {found.key} to rotate its WireGuard key", flush=True)
        if wait:
            await follow(look, timeout, _UNFINISHED)
