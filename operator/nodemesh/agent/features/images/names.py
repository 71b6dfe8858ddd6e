"""Image names, read as Docker and Kubernetes read them."""

from dataclasses import dataclass

from nodemesh.protocol.images import Image

DOCKER_HUB = "docker.io"
_DOCKER_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")


def canonical_registry(host: str) -> str:
    return DOCKER_HUB if host.lower() in _DOCKER_HUB_ALIASES else host.lower()


@dataclass(frozen=True)
class Reference:
    """A full name. Podman would look a short one up in the host's own list of registries."""

    registry: str
    path: str
    tag: str
    digest: str | None

    @classmethod
    def of(cls, image: Image) -> "Reference":
        name = image.name.partition("@")[0]
        registry, slash, rest = name.partition("/")
        is_host = registry == "localhost" or registry != registry.lower() or {*".:"} & {*registry}
        if not (slash and is_host):
            registry, rest = DOCKER_HUB, name
        registry = canonical_registry(registry)
        path, _, tag = rest.partition(":")
        if registry == DOCKER_HUB and "/" not in path:
            path = f"library/{path}"
        return cls(registry, path, tag or "latest", image.pinned)

    @property
    def repository(self) -> str:
        return f"{self.registry}/{self.path}"

    def __str__(self) -> str:
        return self.repository + (f"@{self.digest}" if self.digest else f":{self.tag}")
