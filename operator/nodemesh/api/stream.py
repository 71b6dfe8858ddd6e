"""The NodeStream resource: the right to run a command in an instance, or to reach its data."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import AGE, Column, Model, Resource, Status, condition_column
from nodemesh.api.rules import IMMUTABLE
from nodemesh.api.values import ObjectName


class StreamAction(StrEnum):
    EXEC = "Exec"
    EXPORT_VOLUME = "ExportVolume"
    IMPORT_VOLUME = "ImportVolume"


class NodeStreamSpec(Model):
    """What is asked, and by whom."""

    action: StreamAction
    """`Exec` runs a command in an instance. The others read or fill a kept volume."""
    service: ObjectName
    """The name of the NodeService that it concerns, in this namespace."""
    arguments: Annotated[str, Field(max_length=8192)] = "{}"
    """The action's own arguments, as JSON. Those of a command line are not among them."""
    user: Annotated[str, Field(min_length=1, max_length=512)]
    """Who asks. An admission policy refuses any name but that of the object's creator."""
    secret_hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$", max_length=64)]
    """The SHA-256 of a secret that the command shows to the gateway, once."""


class NodeStreamStatus(Status):
    """The answer."""

    result: str | None = None
    """Where to dial and which authority to trust, as JSON."""


class NodeStream(Resource):
    """A one-time ticket for a connection to a host. `nodemesh` creates and deletes these."""

    plural = "nodestreams"
    columns = (
        Column("Action", ".spec.action"),
        Column("Service", ".spec.service"),
        Column("User", ".spec.user"),
        condition_column("Answer", "Ready", "message"),
        AGE,
    )

    spec: Annotated[NodeStreamSpec, IMMUTABLE]
    status: NodeStreamStatus = NodeStreamStatus()
