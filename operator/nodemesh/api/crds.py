"""CustomResourceDefinitions, generated from the models."""

from datetime import timedelta
from typing import Any

import durationpy
import yaml
from pydantic.json_schema import GenerateJsonSchema

from nodemesh.api.base import GROUP, VERSION, Model, Resource
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.job import NodeJob
from nodemesh.api.node import Node
from nodemesh.api.request import NodeRequest
from nodemesh.api.service import NodeService
from nodemesh.api.stream import NodeStream

KINDS: tuple[type[Resource], ...] = (
    NodeCluster,
    Node,
    NodeService,
    NodeJob,
    HostDeployment,
    NodeRequest,
    NodeStream,
)

Schema = dict[str, Any]

_SHORT_NAME = {
    "rule": "size(self.metadata.name) <= 63",
    "message": "metadata.name must be at most 63 characters",
}
_UNDOTTED_NAME = {
    "rule": "!self.metadata.name.contains('.')",
    "message": "metadata.name must have no dot, since it is one label of a DNS name",
}
_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}


class _Generator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        if isinstance(dft, Model):
            return dft.document()
        return durationpy.to_str(dft) if isinstance(dft, timedelta) else super().encode_default(dft)


def _structural(schema: Schema, definitions: Schema) -> Schema:
    """Rewrite pydantic's JSON Schema into the subset that Kubernetes accepts."""
    schema = dict(schema)
    if options := schema.pop("anyOf", None):
        (only,) = (option for option in options if option != {"type": "null"})
        return _structural({**only, **schema}, definitions)
    if reference := schema.pop("$ref", None):
        return _structural({**definitions[reference.rpartition("/")[2]], **schema}, definitions)
    schema.pop("title", None)
    if "description" in schema:
        schema["description"] = " ".join(schema["description"].split())
    if schema.get("default") in (None, []) or (
        schema["default"] == {} and "properties" not in schema
    ):
        schema.pop("default", None)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _structural(schema[key], definitions)
    if "properties" in schema:
        fields = schema["properties"].items()
        schema["properties"] = {name: _structural(field, definitions) for name, field in fields}
    return schema


def _default_to_empty(schema: Schema) -> None:
    """Give a default to each list and map that is merged by entry, and may be empty.

    When server-side apply removes the last entry it leaves a null, which the API server then
    refuses unless a default replaces it (kubernetes/kubernetes#103011).
    """
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            if "x-kubernetes-list-map-keys" in field and not field.get("minItems"):
                field.setdefault("default", [])
            elif "additionalProperties" in field and not field.get("minProperties"):
                field.setdefault("default", {})
        _default_to_empty(field)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            _default_to_empty(schema[key])


def schema_of(kind: type[Resource]) -> Schema:
    generated = kind.model_json_schema(schema_generator=_Generator)
    parts = {
        part: _structural(generated["properties"][part], generated["$defs"])
        for part in ("spec", "status")
    }
    _default_to_empty(parts["spec"])
    # Flux treats an object with no observedGeneration as healthy.
    parts["status"]["default"] = {"observedGeneration": -1}
    return {
        "description": generated["description"],
        "type": "object",
        **({"required": ["spec"]} if "spec" in generated["required"] else {}),
        "x-kubernetes-validations": [_SHORT_NAME, *([] if kind.dotted_names else [_UNDOTTED_NAME])],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            **parts,
        },
    }


def definition(kind: type[Resource]) -> Schema:
    columns = [
        {"name": c.name, "type": c.type, "jsonPath": c.path, **({"priority": 1} if c.wide else {})}
        for c in kind.columns
    ]
    names = {
        "kind": kind.__name__,
        "plural": kind.plural,
        "singular": kind.__name__.lower(),
        **({"shortNames": list(kind.short_names)} if kind.short_names else {}),
        "categories": ["nodemesh"],
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **({"scale": _SCALE} if kind.scalable else {})},
        "additionalPrinterColumns": columns,
        "schema": {"openAPIV3Schema": schema_of(kind)},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def as_yaml() -> str:
    header = "# Generated by `nodemesh crds` from the models in nodemesh.api. Do not edit.\n"
    return header + yaml.dump_all(
        map(definition, KINDS), Dumper=_Dumper, sort_keys=False, width=100
    )
