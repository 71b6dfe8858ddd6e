"""The DNS and SPIFFE names in a mesh's domain."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from nodemesh.protocol.codec import Value

Alias = Annotated[str, Meta(pattern=r"\A[a-z0-9_][-a-z0-9_.]*\Z", max_length=63)]


class Naming(Value):
    """What a service asks of DNS beyond its own name."""

    aliases: tuple[Alias, ...] = ()
    when_unhealthy: bool = False  # With no healthy instance, its names lead to the others.


@dataclass(frozen=True)
class Names:
    domain: str

    def node(self, node: str) -> str:
        return f"{node}.nodes.{self.domain}"

    def service(self, service: str) -> str:
        return f"{service}.svc.{self.domain}"

    def instance(self, service: str, instance: str) -> str:
        return f"{instance}.{self.service(service)}"

    def backends(self, service: str, port: int, *, local: bool) -> str:
        """The name that a proxy resolves, so that it needs no reload when instances change."""
        return f"{port}.{service}.{'local' if local else 'all'}.proxy.{self.domain}"

    def service_identity(self, service: str) -> str:
        return f"spiffe://{self.domain}/service/{service}"

    @property
    def ingress_identity(self) -> str:
        return f"spiffe://{self.domain}/ingress"
