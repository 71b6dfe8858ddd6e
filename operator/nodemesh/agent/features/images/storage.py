"""What Podman's storage holds. This reads its files, and leaves every change to Podman.

Podman's commands show neither which manifest a tag named, nor the layers of an unfinished pull.
"""

import asyncio
import hashlib
import json
import re
import shutil
from collections.abc import Set
from pathlib import Path

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads.engines import podman

_OCI = "application/vnd.oci.image"
_ACCEPT_ALL = '{"default": [{"type": "insecureAcceptAnything"}]}'


def images() -> set[str]:
    return {image["id"] for image in podman.stored("images")}


def images_of_containers() -> set[str]:
    return {container.get("image", "") for container in podman.stored("containers")}


def has_containers() -> bool:
    return bool(podman.stored("containers"))


def pulled_digest(image: str, since_ns: int) -> str:
    """The digest of what a pull fetched first: the list of all architectures, if there is one.

    Earlier pulls may have reached the same image by other manifests. Each pull writes its own anew.
    """
    found: dict[tuple[bool, int], bytes] = {}
    for path in (podman.storage() / "overlay-images" / image).glob("[!.]*"):
        if (written := path.stat().st_mtime_ns) >= since_ns:
            content = path.read_bytes()
            if content.lstrip().startswith(b"{") and "schemaVersion" in (
                body := json.loads(content)
            ):
                found["manifests" in body, written] = content
    if not found:
        raise HostError("Podman stored no manifest for the image")
    return _digest(found[max(found)])


def stray_layers() -> list[list[str]]:
    """The chains of layers that no image or container ends in, each by its layers' digests."""
    # Podman itself removes a layer that it had not finished, but not those below it.
    layers = {
        layer["id"]: layer
        for layer in podman.stored("layers")
        if "diff-digest" in layer and not layer.get("flags", {}).get("incomplete")
    }
    used = {layer.get("parent") for layer in layers.values()}
    for owner in (*podman.stored("images"), *podman.stored("containers")):
        used |= {owner.get("layer"), *owner.get("mapped-layers", ())}
    chains = []
    for top in sorted(layers.keys() - used):
        chain = [layers[top]]
        while parent := layers.get(chain[-1].get("parent")):
            chain.append(parent)
        chains.append([layer["diff-digest"] for layer in reversed(chain)])
    return chains


async def remove_images(unwanted: Set[str]) -> None:
    """Podman refuses to remove one that a container has come to use meanwhile."""
    for image in podman.stored("images"):
        # With several names it would need --force, which also removes its containers.
        if image["id"] in unwanted and len(image.get("names", ())) > 1:
            await podman.run("untag", image["id"])
    # Podman passes over an image on which another is built, so each round may free more.
    left: Set[str] = set()
    while (present := unwanted & images()) and present != left:
        await podman.run("rmi", "--ignore", "--no-prune", *sorted(left := present))


async def remove_layers(chain: list[str]) -> None:
    """Podman removes layers only with their image, so make an image of these and remove that."""
    config = json.dumps({"rootfs": {"type": "layers", "diff_ids": chain}}).encode()
    image = _digest(config).removeprefix("sha256:")
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.manifest.v1+json",
        "config": _descriptor("config.v1+json", _digest(config), len(config)),
        "layers": [_descriptor("layer.v1.tar", digest, 1) for digest in chain],
    }
    (folder := podman.RUN_FOLDER / "stray").mkdir(parents=True, exist_ok=True)
    try:
        (folder / image).write_bytes(config)
        (folder / "manifest.json").write_text(json.dumps(manifest))
        await podman.run("pull", "--quiet", accept_all(), f"dir:{folder}")
    finally:
        shutil.rmtree(folder)
    await remove_images({image})


def accept_all() -> str:
    """Podman's option for a policy that asks for no signature."""
    (path := podman.RUN_FOLDER / "policy.json").write_text(_ACCEPT_ALL)
    return f"--signature-policy={path}"


async def flush() -> None:
    """Podman does not wait for a layer's files to reach the disk."""
    await programs.run("sync", "--file-system", str(podman.storage()), timeout=1800)


async def delete() -> None:
    """Podman mounts a folder of the storage on itself."""
    folders = (podman.FOLDER, podman.RUN_FOLDER)
    for line in reversed(Path("/proc/self/mounts").read_bytes().splitlines()):
        escaped = line.split()[1].decode(errors="surrogateescape")
        point = Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), escaped))
        if any(folder.resolve() in point.parents for folder in folders):
            await programs.run("umount", "--lazy", str(point))
    for folder in filter(Path.exists, folders):
        try:
            await asyncio.to_thread(shutil.rmtree, folder)
        except OSError:
            if not folder.is_mount() or any(folder.iterdir()):  # It may be a disk of its own.
                raise


def _descriptor(kind: str, digest: str, size: int) -> dict[str, object]:
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": size}


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
