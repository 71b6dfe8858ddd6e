"""Kinds of machine: the classes, pools and enrollment rules of a NodeCluster."""

from typing import Annotated

from pydantic import Field, StrictBool

from nodemesh.api.base import Model
from nodemesh.api.rules import Rule
from nodemesh.api.selector import Role
from nodemesh.api.values import Labels, Name, Range


class NodeClass(Model):
    """Defaults for Nodes of one kind. A pool's values win over these, and a Node's over both."""

    role: Role | None = None
    """The role of its Nodes."""
    labels: Labels = {}
    """Labels that selectors see on its Nodes."""
    ingress: StrictBool | None = None
    """Whether its Nodes serve ingress."""


class Pool(NodeClass):
    """Defaults for a group of Nodes. A Node's own values win over these."""

    node_class: Name | None = None
    """The class of its Nodes."""


_Listed = Field(min_length=1, max_length=32)
MacPrefix = Annotated[str, Field(pattern="^[0-9a-fA-F]{2}(:[0-9a-fA-F]{2}){0,5}:?$", max_length=18)]


class HostMatch(Model):
    """All given keys must hold. A host reports its own name and MAC addresses, unverified."""

    checks = (
        Rule(
            "has(self.hostnamePrefix) || has(self.sourceCIDRs) || has(self.macPrefixes)",
            lambda match: match.document(),
            "an empty match is refused; write `sourceCIDRs: [0.0.0.0/0]` to match every host",
        ),
    )

    hostname_prefix: (
        Annotated[str, Field(pattern="^[a-z0-9][-a-z0-9.]*$", max_length=63)] | None
    ) = None
    """How its host name, in lower case, begins."""
    source_cidrs: Annotated[tuple[Range, ...], _Listed] | None = Field(
        default=None, alias="sourceCIDRs"
    )
    """The gateway sees its connection come from one of these."""
    mac_prefixes: Annotated[tuple[MacPrefix, ...], _Listed] | None = None
    """One of its MAC addresses begins with one of these."""


class EnrollmentRule(Model):
    """Makes a Node for a host that enrolls with a cluster token."""

    priority: Annotated[int, Field(ge=-1000000, le=1000000, strict=True)] = 0
    """Of the rules that match, the highest wins, and then the first by name."""
    match: HostMatch
    pool: Name | None = None
    """The new Node's pool."""
    node_class: Name | None = None
    """The new Node's class."""
